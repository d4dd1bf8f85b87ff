//go:build kind

package kind

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// The Services in testdata.
const (
	webIP, webNodePort       = "10.96.0.100", 30010
	stickyIP                 = "10.96.0.101"
	localIP, localNodePort   = "10.96.0.102", 30012
	singleIP, singleNodePort = "10.96.0.103", 30013
	lateIP, lateNodePort     = "10.96.0.104", 30014
	fragileNodePort          = 30015
)

// many requests miss one of two endpoints with a chance of 2^-39.
const many = "-count=40"

func clusterIP(scheme, ip string) string { return scheme + "://" + ip + ":80" }

func (n *node) port(scheme string, port int) string {
	return fmt.Sprintf("%s://%s:%d", scheme, n.ip, port)
}

// flows reaches the Services by every path, with new sockets of these schemes.
func (c *cluster) flows(schemes ...string) []flow {
	outside := flow{c.outside, []string{c.worker.port("tcp", localNodePort)}}
	var inside []string
	for _, scheme := range schemes {
		inside = append(inside, clusterIP(scheme, webIP))
		outside.targets = append(outside.targets, c.controlPlane.port(scheme, webNodePort),
			c.worker.port(scheme, webNodePort))
	}
	inside = append(inside, clusterIP("tcp", stickyIP), clusterIP("tcp", singleIP))
	return []flow{outside, {c.controlPlane.pod, inside}, {c.worker.pod, inside}, {c.worker.host, inside}}
}

// awaitServices waits until both nodes have the rules for all the pods.
func (c *cluster) awaitServices(t *testing.T) {
	t.Helper()
	web := podsOf(t, "web")
	for _, n := range c.nodes() {
		n.pod.await(t, clusterIP("tcp", webIP), clusterIP("udp", webIP), clusterIP("tcp", stickyIP),
			clusterIP("tcp", singleIP))
		eventually(t, func() error { return n.pod.send(t, many, clusterIP("tcp", webIP)).servedBy(web...) })
	}
	c.outside.await(t, c.worker.port("tcp", localNodePort), c.controlPlane.port("tcp", fragileNodePort))
}

// checkServices holds for any proxy, so stock kube-proxy proves the checks right.
func (c *cluster) checkServices(t *testing.T) {
	for name, check := range map[string]func(*testing.T){
		"ClusterIP": c.checkClusterIP, "NodePort": c.checkNodePort, "Local policy": c.checkLocalPolicy,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(t)
		})
	}
}

func (c *cluster) checkClusterIP(t *testing.T) {
	web := podsOf(t, "web")
	for _, n := range c.nodes() {
		for _, scheme := range []string{"tcp", "udp"} {
			result := n.pod.send(t, many, clusterIP(scheme, webIP))
			must(t, result.servedBy(web...))
			must(t, result.seenFrom(n.pod.ip))
			must(t, n.host.send(t, many, clusterIP(scheme, webIP)).servedBy(web...))
		}
	}
	// The pod is its Service's only endpoint, so it must reach itself.
	single := podClient(t, "single", c.worker)
	must(t, single.send(t, clusterIP("tcp", singleIP)).servedBy(podsOf(t, "single")...))
}

func (c *cluster) checkNodePort(t *testing.T) {
	web := podsOf(t, "web")
	for _, n := range c.nodes() {
		for _, scheme := range []string{"tcp", "udp"} {
			must(t, c.outside.send(t, many, n.port(scheme, webNodePort)).servedBy(web...))
		}
		loopback := n.host.send(t, many, fmt.Sprint("tcp://127.0.0.1:", webNodePort))
		if c.nftables { // That mode has no NodePorts on 127.0.0.1.
			must(t, loopback.allFailed("refused"))
		} else {
			must(t, loopback.servedBy(web...))
		}
	}
	// Passed on to the other node, a request takes the first node's address.
	must(t, c.outside.send(t, c.controlPlane.port("tcp", singleNodePort)).seenFrom(c.controlPlane.ip))
}

func (c *cluster) checkLocalPolicy(t *testing.T) {
	must(t, c.outside.send(t, many, c.worker.port("tcp", localNodePort)).seenFrom(c.outside.ip))
	must(t, c.worker.pod.send(t, many, clusterIP("tcp", localIP)).servedBy(podsOf(t, "single")...))

	// The control plane has no endpoint.
	must(t, c.outside.send(t, "-timeout=1s", c.controlPlane.port("tcp", localNodePort)).allFailed("timeout"))
	must(t, c.controlPlane.pod.send(t, "-timeout=1s", clusterIP("tcp", localIP)).allFailed("timeout"))
}

func (c *cluster) rollBackends(t *testing.T) {
	// One source port is one conntrack entry, which points at an old pod.
	udpFlow := []string{"-source-port=9999", clusterIP("udp", webIP)}
	must(t, c.worker.pod.send(t, udpFlow...).noLoss())

	old := slices.Concat(podsOf(t, "web"), podsOf(t, "single"))
	underTraffic(t, c.flows("tcp", "udp"), func() {
		kubectl(t, "rollout", "restart", "ds/web", "deploy/single")
		awaitRollout(t, "default", "ds/web", "deploy/single")
		kubectl(t, append([]string{"wait", "--for=delete", "--timeout", patience.String(), "pod"}, old...)...)
	})

	must(t, c.worker.pod.send(t, udpFlow...).noLoss())
	c.checkClusterIP(t)
}

func (c *cluster) scaleToZero(t *testing.T) {
	kubectl(t, "scale", "deploy/single", "--replicas=0")
	kubectl(t, "delete", "pods", "-l", "app=single", "--force") // It would drain for 10 s.
	eventually(t, func() error {
		left := kubectl(t, "get", "endpointslices", "-l", "kubernetes.io/service-name=single", "-o",
			"jsonpath={.items[*].endpoints[*].addresses}")
		if left != "" {
			return fmt.Errorf("the Service still has %s", left)
		}
		return nil
	})
	plugin(t, 0, "wait", "svc/single")
	target := clusterIP("tcp", singleIP)
	for _, n := range c.nodes() {
		must(t, n.pod.send(t, many, target).allFailed("refused"))
		must(t, n.host.send(t, many, target).allFailed("refused"))
		must(t, c.outside.send(t, many, n.port("tcp", singleNodePort)).allFailed("refused"))
	}

	kubectl(t, "scale", "deploy/single", "--replicas=1")
	awaitRollout(t, "default", "deploy/single")
	c.awaitServices(t)
}

// addAndDeleteService takes a Service with a finalizer through its life.
func (c *cluster) addAndDeleteService(t *testing.T) {
	kubectl(t, "create", "-f", "testdata/late.yaml")
	nodePorts := []string{c.controlPlane.port("tcp", lateNodePort), c.worker.port("tcp", lateNodePort)}
	c.outside.await(t, nodePorts...)

	underTraffic(t, []flow{{c.outside, nodePorts}}, func() {
		kubectl(t, "delete", "service/late", "--wait=false")
		must(t, c.worker.pod.send(t, many, "-interval=50ms", clusterIP("tcp", lateIP)).noLoss())
	})

	// The API server may keep the address and the port allocated after this,
	// so only one scenario can use this Service.
	kubectl(t, "patch", "service/late", "--type=merge", "-p", `{"metadata": {"finalizers": null}}`)
	for _, n := range c.nodes() {
		eventually(t, func() error {
			if rules := n.rules(t); strings.Contains(rules, "default/late") || strings.Contains(rules, lateIP+"/") {
				return fmt.Errorf("%s keeps rules of the deleted Service:\n%s", n.name, rules)
			}
			return nil
		})
	}
	must(t, c.outside.send(t, append([]string{many}, nodePorts...)...).allFailed("refused"))
}
