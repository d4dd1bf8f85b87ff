//go:build kind

package kind

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// patience bounds every wait. It is long because two nodes may share two cores.
const patience = 3 * time.Minute

// cluster is the kind cluster that hack/kind-cluster.sh made.
type cluster struct {
	name                      string
	sluiceImage, trafficImage string
	controlPlane, worker      *node
	outside                   client // on the nodes' network, but no part of the cluster
	nftables                  bool   // the proxies' mode
	stockSpec                 string // kube-proxy's DaemonSet before the first swap
}

// node is a kind node. Its name is also that of its Docker container.
type node struct {
	name, ip  string
	pod, host client
}

func (c *cluster) nodes() []*node { return []*node{c.controlPlane, c.worker} }

// setUp starts the workloads and the clients.
func setUp(t *testing.T) *cluster {
	c := &cluster{
		name:         os.Getenv("KIND_CLUSTER_NAME"),
		sluiceImage:  os.Getenv("SLUICE_IMAGE"),
		trafficImage: os.Getenv("TRAFFIC_IMAGE"),
	}
	// The test deletes kube-proxy, so it must never meet anyone's real cluster.
	if c.name == "" || kubectl(t, "config", "current-context") != "kind-"+c.name {
		t.Fatal(`no test cluster: run "make e2e-kind"`)
	}
	c.controlPlane = &node{name: c.name + "-control-plane"}
	c.worker = &node{name: c.name + "-worker"}

	kubectl(t, "apply", "-f", c.fillIn(t, "workloads.yaml", t.TempDir()))
	awaitRollout(t, "default", "ds/web", "deploy/single", "ds/pod", "ds/host")
	for _, n := range c.nodes() {
		n.pod, n.host = podClient(t, "pod", n), podClient(t, "host", n)
		n.ip = n.host.ip
	}

	id := run(t, "docker", "run", "--detach", "--label", c.name, "--network", "kind", c.trafficImage, "/traffic",
		"serve")
	c.outside = client{
		name: "outside",
		ip:   run(t, "docker", "inspect", "--format", "{{.NetworkSettings.Networks.kind.IPAddress}}", id),
		exec: []string{"docker", "exec", "-i", id},
	}
	return c
}

// fillIn copies a file from testdata into dir, with its ${NAME}s replaced.
func (c *cluster) fillIn(t *testing.T, name, dir string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	must(t, err)
	_, tag, _ := strings.Cut(c.sluiceImage, ":")
	names := strings.NewReplacer("${TRAFFIC_IMAGE}", c.trafficImage, "${SLUICE_TAG}", tag, "${WORKER}", c.worker.name)
	return writeFile(t, dir, name, names.Replace(string(text)))
}

// kustomization makes a folder from a kustomization in testdata and the shipped manifests.
func (c *cluster) kustomization(t *testing.T, name string) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.CopyFS(filepath.Join(dir, "cluster"), os.DirFS("../../cluster")))
	must(t, os.Rename(c.fillIn(t, name, dir), filepath.Join(dir, "kustomization.yaml")))
	return dir
}

// logState prints what helps to understand a failure.
func (c *cluster) logState(t *testing.T) {
	commands := [][]string{
		{"kubectl", "get", "pods,services,endpointslices", "-A", "-o", "wide"},
		{"kubectl", "get", "events", "-A", "--field-selector", "type=Warning"},
		{"kubectl", "-n", "kube-system", "logs", "--prefix", "--all-containers", "--tail=40", "-l", kubeProxyPods},
		{"kubectl", "-n", "kube-system", "logs", "--prefix", "--all-containers", "--tail=40", "-l", standalonePods},
		{"docker", "exec", c.worker.name, "iptables-save"},
	}
	for _, command := range commands {
		out, err := try(command...)
		t.Logf("%s: %v\n%s", strings.Join(command, " "), err, out)
	}
}

// rules returns the node's IPv4 rules.
func (n *node) rules(t *testing.T) string {
	t.Helper()
	return run(t, "docker", "exec", n.name, "sh", "-c",
		"iptables-save && if nft list tables | grep -q 'ip kube-proxy'; then nft list table ip kube-proxy; fi")
}

// podOn returns the name of the node's pod that has a label.
func podOn(t *testing.T, n *node, namespace, label string) string {
	t.Helper()
	return kubectl(t, "-n", namespace, "get", "pods", "-l", label,
		"--field-selector", "spec.nodeName="+n.name, "-o", "jsonpath={.items[0].metadata.name}")
}

// podsOf returns the names of an app's pods, terminating ones included.
func podsOf(t *testing.T, app string) []string {
	t.Helper()
	return strings.Fields(kubectl(t, "get", "pods", "-l", "app="+app, "-o", "jsonpath={.items[*].metadata.name}"))
}

func awaitRollout(t *testing.T, namespace string, workloads ...string) {
	t.Helper()
	kubectl(t, append([]string{"-n", namespace, "rollout", "status", "--timeout", patience.String()}, workloads...)...)
}

// eventually waits until check passes.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("still after %s: %v", patience, err)
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return run(t, append([]string{"kubectl"}, args...)...)
}

// run returns the output of a command that must succeed.
func run(t *testing.T, command ...string) string {
	t.Helper()
	out, err := try(command...)
	must(t, err)
	return out
}

func try(command ...string) (string, error) {
	out, err := exec.Command(command[0], command[1:]...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(command, " "), err, out, exit.Stderr)
	}
	return string(bytes.TrimSpace(out)), err
}

func writeFile(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// contains returns an error unless text holds every one of wants.
func contains(text string, wants ...string) error {
	for _, want := range wants {
		if !strings.Contains(text, want) {
			return fmt.Errorf("no %q in:\n%s", want, text)
		}
	}
	return nil
}
