//go:build kind

package kind

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// These steps follow docs/fleet.md.

// patientNodes keeps a starved node from counting as a silent one.
const patientNodes = "--node-timeout=1m"

// awaitHealthyFleet returns the output of "nodes". A change that is on its way to a node is a warning for a moment.
func awaitHealthyFleet(t *testing.T) (out string) {
	t.Helper()
	eventually(t, func() (err error) {
		out, err = try("kubectl", "sluice", "nodes")
		return err
	})
	t.Logf("kubectl sluice nodes\n%s", out)
	return out
}

// plugin runs "kubectl sluice", and wants an exit status.
func plugin(t *testing.T, status int, args ...string) string {
	t.Helper()
	out, err := try(append([]string{"kubectl", "sluice"}, args...)...)
	t.Logf("kubectl sluice %s\n%s", strings.Join(args, " "), out)
	if (err == nil) != (status == 0) ||
		err != nil && !strings.Contains(err.Error(), fmt.Sprint("exit status ", status)) {
		t.Fatalf("want the exit status %d, got %v", status, err)
	}
	return out
}

func (c *cluster) compare(t *testing.T) {
	must(t, contains(plugin(t, 0, "compare", "--node", c.worker.name, "--image", c.sluiceImage),
		"Sluice and kube-proxy agree"))
	pod := c.debugNode(t, c.controlPlane, "--profile=sysadmin", "--", "sluice", "compare")
	must(t, contains(kubectl(t, "-n", "kube-system", "logs", pod), "Sluice and kube-proxy agree"))
}

// debugNode runs Sluice's image on a node until it has succeeded, and returns the pod's name.
func (c *cluster) debugNode(t *testing.T, n *node, args ...string) string {
	t.Helper()
	created := kubectl(t,
		append([]string{"-n", "kube-system", "debug", "node/" + n.name, "--image", c.sluiceImage}, args...)...)
	pod := regexp.MustCompile(`node-debugger-\S+`).FindString(created)
	kubectl(t, "-n", "kube-system", "wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout", patience.String(),
		"pod", pod)
	return pod
}

func (c *cluster) askMixedFleet(t *testing.T) {
	nodes := awaitHealthyFleet(t)
	for _, row := range []string{
		c.worker.name + ` +sluice .* iptables +healthy`, c.controlPlane.name + ` +kube-proxy .* healthy`,
	} {
		if !regexp.MustCompile(row).MatchString(nodes) {
			t.Errorf("no row matches %s", row)
		}
	}
	plugin(t, 3, "wait", "svc/web")
	plugin(t, 0, "wait", "svc/web", "--sluice-only")
	must(t, contains(plugin(t, 3, "doctor", "node-name"), "The node runs kube-proxy. (on "+c.controlPlane.name))
	_, err := try("kubectl", "sluice", "status", "--node", c.controlPlane.name)
	if message := fmt.Sprint(err); !strings.Contains(message, "runs kube-proxy") || strings.Contains(message, "OCI") {
		t.Errorf("status on kube-proxy's node: %s", message)
	}
}

func (c *cluster) askFleet(t *testing.T) {
	awaitHealthyFleet(t)

	// Once wait returns, no node may still serve the old port.
	for _, port := range []int{81, 80} {
		kubectl(t, "patch", "service", "single", "--type=json", "-p",
			fmt.Sprintf(`[{"op": "replace", "path": "/spec/ports/0/port", "value": %d}]`, port))
		plugin(t, 0, "wait", "svc/single")
		for _, n := range c.nodes() {
			must(t, n.pod.send(t, fmt.Sprintf("tcp://%s:%d", singleIP, port)).noLoss())
		}
	}
	client := "pod/" + podOn(t, c.worker, "default", "app=pod")
	must(t, contains(plugin(t, 0, "status", "--node", c.worker.name), "nftables"))
	must(t, contains(plugin(t, 0, "explain", "svc/web", "--from", client), c.worker.pod.ip, "forwarded",
		podOn(t, c.controlPlane, "default", "app=web")+" on "+c.controlPlane.name))
	must(t, contains(plugin(t, 0, "doctor"), "(2 nodes)"))
	underTraffic(t, []flow{{c.worker.pod, []string{clusterIP("tcp", webIP)}}}, func() {
		must(t, contains(plugin(t, 0, "top"), "through 2 nodes", "default/web"))
	})
}
