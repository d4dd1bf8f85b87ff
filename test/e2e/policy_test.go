package e2e

import (
	"net/netip"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestExternalPolicyLocal(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1), externalLocal)
		w.start()

		for _, frontend := range w.externalFrontends(web) {
			w.expect(w.outside, frontend, servedBy(w.a1))
			w.expect(w.client, frontend, servedBy(w.a1, w.b1))
			w.expect(w.a.Namespace, frontend, masqueradedTo(w.a1, w.b1))
		}
		w.expect(w.outside, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expectLeftOut(w.outside, balancer, w.b1, "not local")
	})
}

func TestExternalPolicyLocalWithNoEndpointHere(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.b1), externalLocal)
		w.start()
		w.startOn(w.b, w.options())

		for _, frontend := range w.externalFrontends(web) {
			w.expect(w.outside, frontend, dropped)
			w.expect(w.client, frontend, servedBy(w.b1))
			w.expect(w.a.Namespace, frontend, masqueradedTo(w.b1))
		}
		w.expect(w.outside, nodePort(w.b, web), servedBy(w.b1))
	})
}

func TestExternalPolicyCoversExternalIPsOfAClusterIPService(t *testing.T) {
	scenario(t, func(w *world) {
		w.service("web", ready(w.a1, w.b1), withExternalIPs, externalLocal)
		w.start()

		w.expect(w.outside, external, servedBy(w.a1))
	})
}

func TestInternalPolicyLocal(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort, internalLocal)
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
		w.expect(w.a.Namespace, clusterIP(web), masqueradedTo(w.a1))
		w.expect(w.client, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))

		w.setEndpoints(web, w.b1.Endpoint)
		w.settle()
		w.expect(w.client, clusterIP(web), dropped)
		w.expect(w.a.Namespace, clusterIP(web), dropped)
		w.expect(w.client, nodePort(w.a, web), masqueradedTo(w.b1))
	})
}

func TestDetectLocalModes(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort, externalLocal)
		local := w.service("local", ready(w.a1))
		w.sendThroughA(clusterIP(local).ips)
		for _, flags := range [][]string{
			{"--detect-local-mode=ClusterCIDR"},
			{"--detect-local-mode=NodeCIDR"},
			{"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge},
			{"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=" + lab.PodBridge[:2]},
		} {
			w.Log(flags)
			w.start(flags...)
			w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
			w.expect(w.outside, clusterIP(web), masqueradedTo(w.a1, w.b1))
			w.expect(w.client, nodePort(w.a, web), servedBy(w.a1, w.b1))

			// Only the cluster's CIDR takes in the pods of other nodes.
			want := masqueradedTo(w.a1)
			if flags[0] == "--detect-local-mode=ClusterCIDR" {
				want = servedBy(w.a1)
			}
			w.expect(w.b2.Namespace, clusterIP(local), want)
		}
	})
}

func TestAFamilyWithoutClusterCIDRDetectsNoPods(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort, externalLocal)
		local := w.service("local", ready(w.a1))
		w.start("--cluster-cidr=10.244.0.0/16")

		w.expect(w.outside, clusterIP(local).only(lab.IPv4), masqueradedTo(w.a1))
		w.expect(w.outside, clusterIP(local).only(lab.IPv6), servedBy(w.a1))
		w.expect(w.client, nodePort(w.a, web).only(lab.IPv6), servedBy(w.a1))
	})
}

// sendThroughA makes node b, which must run no proxy, pass addresses on to node a.
func (w *world) sendThroughA(ips lab.IPs) {
	w.Helper()
	for family, ip := range ips {
		w.must(w.b.Route(netip.PrefixFrom(ip, ip.BitLen()), w.a.IPs[family]))
	}
}
