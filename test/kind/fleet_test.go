//go:build kind

package kind

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// These steps follow docs/fleet.md.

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

func (c *cluster) helm(t *testing.T, verb string, args ...string) {
	t.Helper()
	_, tag, _ := strings.Cut(c.sluiceImage, ":")
	values := fmt.Sprintf("{image: {tag: %q}, apiServer: {host: %q}, clusterCIDR: %q, mode: nftables, extraArgs: "+
		"[--conntrack-max-per-core=0]}",
		tag, c.controlPlane.ip, podCIDR)
	run(t, slices.Concat([]string{
		"helm", verb, "sluice", "../../cluster/chart", "-n", "kube-system", "-f",
		writeFile(t, t.TempDir(), "values.yaml", values),
	}, args)...)
}

func (c *cluster) startCanary(t *testing.T) {
	c.seamlessly(t, func() {
		kubectl(t, "-n", "kube-system", "patch", "ds/kube-proxy", "--patch-file",
			"../../cluster/canary/kube-proxy.yaml")
		awaitRollout(t, "kube-system", "ds/kube-proxy")
		c.helm(t, "install", "--set", "nodeSelector.node-proxy=sluice")
		kubectl(t, "label", "node", c.worker.name, "node-proxy=sluice")
		eventually(t, func() error { return contains(c.worker.rules(t), "goto service-sluice/") })
		awaitRollout(t, "kube-system", "ds/sluice")
	})
}

func (c *cluster) askMixedFleet(t *testing.T) {
	nodes := plugin(t, 0, "nodes")
	for _, row := range []string{
		c.worker.name + ` +sluice .* nftables +healthy`, c.controlPlane.name + ` +kube-proxy .* healthy`,
	} {
		if !regexp.MustCompile(row).MatchString(nodes) {
			t.Errorf("no row matches %s", row)
		}
	}
	plugin(t, 3, "wait", "svc/web")
	plugin(t, 0, "wait", "svc/web", "--sluice-only")
}

func (c *cluster) canaryBack(t *testing.T) {
	c.back(t, func() {
		kubectl(t, "label", "node", c.worker.name, "--overwrite", "node-proxy=none")
		kubectl(t, "-n", "kube-system", "wait", "pods", "--for=delete", "--timeout", patience.String(), "-l",
			standalonePods, "--field-selector", "spec.nodeName="+c.worker.name)
		kubectl(t, "label", "node", c.worker.name, "node-proxy-")
		c.awaitNoRule(t, sluiceChain)
	})
}

func (c *cluster) canaryForward(t *testing.T) {
	c.seamlessly(t, func() {
		kubectl(t, "label", "nodes", "--all", "--overwrite", "node-proxy=sluice")
		c.awaitNoRule(t, upstreamChain)
		awaitRollout(t, "kube-system", "ds/sluice")
		c.helm(t, "upgrade", "--reset-values")
		kubectl(t, "-n", "kube-system", "delete", "ds/kube-proxy")
		c.awaitSluice(t, "ds/sluice", standalonePods)
	})
}

func (c *cluster) askFleet(t *testing.T) {
	plugin(t, 0, "nodes")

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
	must(t, contains(plugin(t, 0, "explain", "svc/web", "--from", client), c.worker.pod.ip, "forwarded"))
	plugin(t, 0, "doctor", "--from", client)
	underTraffic(t, []flow{{c.worker.pod, []string{clusterIP("tcp", webIP)}}}, func() {
		must(t, contains(plugin(t, 0, "top", "--node", c.worker.name), "default/web"))
	})
}
