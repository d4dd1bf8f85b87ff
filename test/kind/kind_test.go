//go:build kind

package kind

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

const (
	kubeProxyPods  = "k8s-app=kube-proxy"
	standalonePods = "app.kubernetes.io/name=sluice"
	podCIDR        = "10.244.0.0/16" // kind's default
)

var (
	// Upstream's chain names end in base32, which has no 0, 1, 8 or 9.
	upstreamChain = regexp.MustCompile(`(?m)^:KUBE-SEP-[A-Z2-7]{16} |chain endpoint-`)
	sluiceChain   = regexp.MustCompile(`(?m)^:KUBE-(SVC|SVL|EXT|FW|SEP)-\w*[0189]\w* |goto service-sluice/`)
	serviceRule   = regexp.MustCompile(`KUBE-(SERVICES|SVC-|SEP-|NODEPORTS)|SLUICE-|table ip kube-proxy`)
)

// TestDropIn follows one cluster through an operator's steps, in order.
func TestDropIn(t *testing.T) {
	c := setUp(t)
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"wait for stock kube-proxy", c.awaitServices},
		{"Services under stock kube-proxy", c.checkServices},
		{"compare", c.compare},
		{"canary", c.canary},
		{"the plugin beside kube-proxy", c.askMixedFleet},
		{"a planted fault stops the swap", c.swapIntoAFault},
		{"swap the rest", c.swapTheRest},
		{"Services under Sluice", c.checkServices},
		{"status, explain and doctor", func(t *testing.T) { c.askTheNode(t, kubeProxyPods) }},
		{"rolling update of the backends", c.rollBackends},
		{"scale to zero", c.scaleToZero},
		{"deletion with a finalizer", c.addAndDeleteService},
		{"roll back", c.rollBack},
		{"Services after the rollback", c.checkServices},
		{"kustomize patch, with maxSurge", c.patch},
		{"undo from the other data plane", c.undoFromNFTables},
		{"installers' invocations", c.checkInvocations}, // While kubeadm's file still has the iptables mode.
		{"stock kube-proxy in the nftables mode", c.switchToNFTables},
		{"compare in that mode", c.compare},
		{"swap the image in that mode", c.swap},
		{"Services under Sluice on nftables", c.checkServices},
		{"status, explain and doctor on nftables", func(t *testing.T) { c.askTheNode(t, kubeProxyPods) }},
		{"nodes, wait and the nodes' commands", c.askFleet},
		{"trace", c.trace},
		{"roll back to that mode", c.rollBack},
		{"the chart with kube-proxy's configuration", c.installChart},
		{"clean the nodes", c.cleanNodes},
		{"stand-alone DaemonSet", c.startStandalone},
		{"Services under the stand-alone DaemonSet", c.checkServices},
		{"status, explain and doctor, unprivileged", func(t *testing.T) { c.askTheNode(t, standalonePods) }},
		{"upgrade the stand-alone DaemonSet", c.upgradeStandalone},
		{"a node is cut off", c.cutOffANode},
	} {
		if !t.Run(step.name, step.run) {
			c.logState(t)
			return
		}
	}
}

func (c *cluster) swap(t *testing.T) {
	c.seamlessly(t, func() {
		kubectl(t, "-n", "kube-system", "set", "image", "ds/kube-proxy", "kube-proxy="+c.sluiceImage)
		c.awaitSluice(t, "ds/kube-proxy", kubeProxyPods)
	})
}

func (c *cluster) rollBack(t *testing.T) {
	for _, n := range c.nodes() {
		if rules := n.rules(t); !sluiceChain.MatchString(rules) {
			t.Fatalf("%s has none of Sluice's own chains to collect:\n%s", n.name, rules)
		}
	}
	c.back(t, func() {
		kubectl(t, "-n", "kube-system", "rollout", "undo", "ds/kube-proxy")
		awaitRollout(t, "kube-system", "ds/kube-proxy")
		c.awaitNoRule(t, sluiceChain)
	})
}

func (c *cluster) patch(t *testing.T) {
	// kube-proxy then stays until Sluice is ready, and has the port of Sluice's probe.
	kubectl(t, "-n", "kube-system", "patch", "ds/kube-proxy", "-p",
		`{"spec": {"updateStrategy": {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}}}`)
	dir := c.kustomization(t, "patched.yaml")
	writeFile(t, dir, "kube-proxy.yaml", kubectl(t, "-n", "kube-system", "get", "ds/kube-proxy", "-o", "yaml"))
	c.seamlessly(t, func() {
		kubectl(t, "apply", "-k", dir)
		c.awaitSluice(t, "ds/kube-proxy", kubeProxyPods)
	})
	must(t, contains(kubectl(t, "-n", "kube-system", "describe", "pods", "-l", kubeProxyPods), ":10256/readyz"))
}

// switchToNFTables has no traffic, as kube-proxy changes its mode with a gap.
func (c *cluster) switchToNFTables(t *testing.T) {
	config := kubectl(t, "-n", "kube-system", "get", "configmap/kube-proxy", "-o", "yaml")
	config = regexp.MustCompile(`(?m)^( +mode:) (iptables|"")$`).ReplaceAllString(config, "$1 nftables")
	kubectl(t, "replace", "-f", writeFile(t, t.TempDir(), "config.yaml", config))
	kubectl(t, "-n", "kube-system", "delete", "pods", "-l", kubeProxyPods)
	awaitRollout(t, "kube-system", "ds/kube-proxy")
	for _, n := range c.nodes() {
		eventually(t, func() error { return contains(n.rules(t), "chain endpoint-") })
	}
	c.nftables = true
	c.awaitServices(t)
}

func (c *cluster) installChart(t *testing.T) {
	config := kubectl(t, "-n", "kube-system", "get", "configmap/kube-proxy", "-o", `jsonpath={.data.config\.conf}`)
	_, tag, _ := strings.Cut(c.sluiceImage, ":")
	c.seamlessly(t, func() {
		kubectl(t, "-n", "kube-system", "delete", "ds/kube-proxy")
		run(t, "helm", "install", "sluice", "../../cluster/chart", "-n", "kube-system", "--set-string=image.tag="+tag,
			"--set=apiServer.host="+c.controlPlane.ip, "--set-file=config="+writeFile(t, t.TempDir(), "config", config))
		c.awaitSluice(t, "ds/sluice", standalonePods)
	})
	must(t, contains(c.worker.rules(t), "goto service-sluice/")) // Only the file names the mode.
}

// cleanNodes leaves the nodes as if no proxy had ever run.
func (c *cluster) cleanNodes(t *testing.T) {
	run(t, "helm", "uninstall", "sluice", "-n", "kube-system", "--cascade=foreground", "--wait")
	for _, n := range c.nodes() {
		// The command that docs/install.md gives.
		c.debugNode(t, n, "--profile=netadmin", "--env", "XTABLES_LOCKFILE=/host/run/xtables.lock", "--", "sluice",
			"--cleanup")
	}
	c.awaitNoRule(t, serviceRule)
	for _, n := range c.nodes() {
		run(t, "docker", "exec", n.name, "sysctl", "-w", "net.ipv4.conf.all.route_localnet=0")
		run(t, "docker", "exec", n.name, "conntrack", "--flush")
		must(t, c.outside.send(t, n.port("tcp", webNodePort)).allFailed("refused"))
	}
}

func (c *cluster) startStandalone(t *testing.T) {
	c.nftables = false
	kubectl(t, "-n", "kube-system", "create", "configmap", "sluice", "--from-literal=apiHost="+c.controlPlane.ip,
		"--from-literal=apiPort=6443", "--from-literal=clusterCIDR="+podCIDR)
	kubectl(t, "taint", "node", c.worker.name, "example.com/any=1:NoSchedule")
	kubectl(t, "apply", "-k", c.kustomization(t, "standalone.yaml"))
	c.awaitSluice(t, "ds/sluice", standalonePods)

	logs := kubectl(t, "-n", "kube-system", "logs", "--all-containers", "--tail=-1", "-l", standalonePods)
	lack := regexp.MustCompile(`(?i).*(forbidden|not permitted|read-only file system).*`).FindString(logs)
	if lack != "" {
		t.Errorf("the pod lacks a right: %s", lack)
	}
}

func (c *cluster) upgradeStandalone(t *testing.T) {
	c.seamlessly(t, func() {
		kubectl(t, "-n", "kube-system", "rollout", "restart", "ds/sluice")
		c.awaitSluice(t, "ds/sluice", standalonePods)
	})
}

// askTheNode runs Sluice's commands in its pod, with no flags.
func (c *cluster) askTheNode(t *testing.T, label string) {
	sluice := func(args ...string) string {
		pod := podOn(t, c.worker, "kube-system", label)
		out := kubectl(t, append([]string{"-n", "kube-system", "exec", pod, "--", "sluice"}, args...)...)
		t.Logf("sluice %s\n%s", strings.Join(args, " "), out)
		return out
	}
	must(t, contains(sluice("status"), c.worker.name, "IPv4"))
	endpoints := strings.Fields(kubectl(t, "get", "pods", "-l", "app=web", "-o", "jsonpath={.items[*].status.podIP}"))
	must(t, contains(sluice("explain", "default/web"), append(endpoints, webIP)...))
	must(t, contains(sluice("doctor"), "settings of sluice (pid", " 0 failed, 0 could not check"))
}

// seamlessly changes the proxy under traffic. No request may be lost, open
// connections must last, and clients with affinity must keep their endpoint.
func (c *cluster) seamlessly(t *testing.T, change func()) {
	t.Helper()
	sticky := clusterIP("tcp", stickyIP)
	results := underTraffic(t, c.flows("tcp", "udp", "stream"), func() {
		change()
		// Keeps the traffic going for a while on the new rules.
		must(t, c.worker.pod.send(t, many, "-interval=50ms", sticky).noLoss())
	})
	for _, result := range results[sticky] {
		if len(result.servers) != 1 {
			t.Errorf("%s: affinity broke: %v", result.what, result.servers)
		}
	}
}

// back is seamlessly for a return to kube-proxy. In the nftables mode that does
// not know Sluice's record of clients, who may move once.
func (c *cluster) back(t *testing.T, change func()) {
	t.Helper()
	if c.nftables {
		underTraffic(t, c.flows("tcp", "udp", "stream"), change)
	} else {
		c.seamlessly(t, change)
	}
}

// awaitSluice waits until Sluice alone serves both nodes.
func (c *cluster) awaitSluice(t *testing.T, daemonSet, label string) {
	t.Helper()
	awaitRollout(t, "kube-system", daemonSet)
	for _, n := range c.nodes() {
		eventually(t, func() error { // After a surge, the pod that is found may be the one that leaves.
			pod := podOn(t, n, "kube-system", label)
			_, err := try("kubectl", "get", "--raw", "/api/v1/namespaces/kube-system/pods/"+pod+":10256/proxy/readyz")
			return err
		})
	}
	c.awaitNoRule(t, upstreamChain)
}

func (c *cluster) awaitNoRule(t *testing.T, unwanted *regexp.Regexp) {
	t.Helper()
	for _, n := range c.nodes() {
		eventually(t, func() error {
			if found := unwanted.FindString(n.rules(t)); found != "" {
				return fmt.Errorf("%s has %s", n.name, found)
			}
			return nil
		})
	}
}
