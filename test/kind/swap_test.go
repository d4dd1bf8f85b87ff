//go:build kind

package kind

import (
	"fmt"
	"testing"
)

// These steps follow "kubectl sluice swap" in docs/install.md.

func (c *cluster) swapCommand(t *testing.T, status int, args ...string) string {
	t.Helper()
	return plugin(t, status, append([]string{"swap", "--yes", patientNodes, "--image", c.sluiceImage}, args...)...)
}

func daemonSetSpec(t *testing.T) string {
	return kubectl(t, "-n", "kube-system", "get", "ds/kube-proxy", "-o", "jsonpath={.spec}")
}

func (c *cluster) canary(t *testing.T) {
	c.stockSpec = daemonSetSpec(t)
	c.seamlessly(t, func() {
		must(t, contains(c.swapCommand(t, 0, "--nodes", c.worker.name), "kubeadm upgrade", "runs on 1 of 2 nodes"))
	})
}

// swapIntoAFault plants one that neither compare nor doctor knows, and that only Sluice meets:
// unlike kube-proxy, it has a socket on each NodePort.
func (c *cluster) swapIntoAFault(t *testing.T) {
	rule := func(verb string) {
		run(t, "docker", "exec", c.controlPlane.name, "iptables", "-t", "raw", verb, "PREROUTING", "-p", "tcp",
			"--dport", fmt.Sprint(fragileNodePort), "-m", "socket", "--nowildcard", "-j", "DROP")
	}
	rule("-A")
	defer rule("-D")
	c.seamlessly(t, func() {
		must(t, contains(c.swapCommand(t, 1), "no longer", "default/fragile",
			"Back on kube-proxy: "+c.controlPlane.name, "runs on 1 of 2 nodes"))
	})
	c.outside.await(t, c.controlPlane.port("tcp", fragileNodePort))
}

func (c *cluster) swapTheRest(t *testing.T) {
	c.seamlessly(t, func() {
		must(t, contains(c.swapCommand(t, 0), "1 of 2 nodes to move", "runs on 2 of 2 nodes"))
		c.awaitSluice(t, "ds/kube-proxy", kubeProxyPods)
	})
}

// undoFromNFTables is where a plain "rollout undo" would lose connections. Affinity does not survive a change of plane.
func (c *cluster) undoFromNFTables(t *testing.T) {
	underTraffic(t, c.flows("tcp", "udp", "stream"), func() {
		kubectl(t, "-n", "kube-system", "set", "env", "ds/kube-proxy", "SLUICE_DATAPLANE=nftables")
		awaitRollout(t, "kube-system", "ds/kube-proxy")
		for _, n := range c.nodes() {
			eventually(t, func() error { return contains(n.rules(t), "goto service-sluice/") })
		}
		eventually(t, func() error {
			out, _ := try("kubectl", "sluice", "doctor", "ipvs-rollback") // It fails while a pod is leaving.
			return contains(out, "swap --undo", "0 passed, 1 warned, 0 failed, 0 could not check")
		})
		must(t, contains(plugin(t, 0, "swap", "--undo", "--yes", patientNodes), "own data plane",
			"runs on 0 of 2 nodes"))
		c.awaitNoRule(t, sluiceChain)
	})
	if now := daemonSetSpec(t); now != c.stockSpec {
		t.Errorf("the DaemonSet is\n%s\nbut was\n%s", now, c.stockSpec)
	}
}
