package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/internal/ask/cli"
)

// shopManifests has a Service with one ready endpoint, and an empty dual-stack NodePort.
const shopManifests = `apiVersion: v1
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
- {addresses: [10.244.0.5], nodeName: n2}
- {addresses: [10.244.0.6], conditions: {ready: false, serving: false}}
---
apiVersion: v1
kind: Service
metadata: {name: empty}
spec: {type: NodePort, clusterIPs: [10.96.0.11, "fd00:96::11"], ports: [{port: 80, nodePort: 30080}]}
`

func execute(cmd *cobra.Command, args, stdin string) (stdout, stderr string, err error) {
	var out, errOut strings.Builder
	cmd.SetArgs(append([]string{}, strings.Fields(args)...))
	cmd.SetIn(strings.NewReader(stdin))
	cmd.SetOut(&out)
	cmd.SetErr(&errOut)
	cmd.SilenceUsage = true
	err = cmd.Execute()
	return out.String(), errOut.String(), err
}

// commandCase is a command line, its exit status, and a part of what it prints.
type commandCase struct {
	args string
	code int
	want string
}

func (c commandCase) check(t *testing.T, cmd *cobra.Command, stdin string) {
	t.Helper()
	stdout, stderr, err := execute(cmd, c.args, stdin)
	exit, classified := errors.AsType[cli.ExitError](err)
	if exit.Code != c.code || classified != (err != nil) || !strings.Contains(stdout+stderr, c.want) {
		t.Errorf("%s %s: exit status %d, want %d and %q in:\n%s%s", cmd.Name(), c.args, exit.Code, c.code, c.want,
			stdout, stderr)
	}
}

func failOn(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
