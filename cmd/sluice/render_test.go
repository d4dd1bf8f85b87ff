package main

import (
	"encoding/json"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice/sluice/internal/ask/cli"
)

func TestRender(t *testing.T) {
	node := func(name, cidr string) string {
		return "---\n{apiVersion: v1, kind: Node, metadata: {name: " + name + "}, spec: {podCIDR: " + cidr + "}}\n"
	}
	oneNode := shopManifests + node("n1", "10.244.1.0/24")
	twoNodes := oneNode + node("n2", "10.244.2.0/24")
	for _, c := range []struct {
		stdin string
		commandCase
	}{
		{shopManifests, commandCase{"-f -", 0, "--to-destination 10.244.0.5:8080"}},
		{shopManifests, commandCase{"-f - --ip-family=IPv6", 0, "-d fd00:96::11/128"}},
		{shopManifests, commandCase{"-f - --cluster-cidr=10.200.0.0/16", 0, "-s 10.200.0.0/16"}},
		{oneNode, commandCase{"-f - --detect-local-mode=NodeCIDR", 0, "-s 10.244.1.0/24"}},
		{twoNodes, commandCase{"-f - --detect-local-mode=NodeCIDR --hostname-override=N2", 0, "-s 10.244.2.0/24"}},
		{twoNodes, commandCase{"-f -", 0, "Warning: the manifests hold 2 Nodes"}},
		{twoNodes, commandCase{"-f - --hostname-override=n3", 0, `Warning: no Node in the manifests is called "n3"`}},
		{node("n1", "10.244.1.0/24"), commandCase{"-f -", 0, "Warning: the manifests hold no Service"}},
		{"", commandCase{"-f -", cli.ExitBadInput, "hold no Service, EndpointSlice or Node"}},
		{"", commandCase{"", cli.ExitBadInput, "-f FILE"}},
		{"", commandCase{"-f /nowhere/\x1b[2J", cli.ExitBadInput, `/nowhere/\x1b[2J: no such file`}},
		{shopManifests + "  oops", commandCase{"-f -", cli.ExitBadInput, "<stdin>:19: invalid YAML"}},
		{shopManifests, commandCase{"-f - --ip-family=5", cli.ExitBadInput, "must be ipv4 or ipv6"}},
		{shopManifests, commandCase{"-f - --cluster-cidr=pods", cli.ExitBadInput, "cluster-cidr"}},
	} {
		c.check(t, newRenderCommand(), c.stdin)
	}
}

func TestRenderIsRestoreInput(t *testing.T) {
	for family, tool := range map[string]string{"ipv4": "iptables", "ipv6": "ip6tables"} {
		// The warning must not end up in the rules.
		stdin, args := shopManifests+"typo: 1\n", "-f - --ip-family="+family
		rules, _, err := execute(newRenderCommand(), args, stdin)
		failOn(t, err)
		for _, backend := range []string{"nft", "legacy"} {
			restore := exec.Command(tool+"-"+backend+"-restore", "--noflush")
			restore.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
			restore.Stdin = strings.NewReader(rules)
			if output, err := restore.CombinedOutput(); err != nil {
				t.Errorf("%s: %v: %s", restore, err, output)
			}
		}

		stdout, _, err := execute(newRenderCommand(), args+" -o json", stdin)
		failOn(t, err)
		var got rendering
		failOn(t, json.Unmarshal([]byte(stdout), &got))
		if got.Restore != rules || got.Services != 2 || len(got.Warnings) != 2 {
			t.Errorf("-o json gives %+v", got)
		}
	}
}
