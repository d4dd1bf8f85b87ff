package e2e

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// sockets are flows that are asked again and again from the same source ports,
// so that only the deletion of their conntrack entries can move them.
type sockets struct {
	w     *world
	flows []*lab.Flow
}

// openSockets does not wait for answers: a TCP connect goes on in the kernel.
func (w *world) openSockets(from *lab.Namespace, targets ...target) sockets {
	s := sockets{w: w}
	for _, to := range targets {
		for _, request := range to.requests() {
			request.Timeout = 100 * time.Millisecond
			flow, _ := from.Open(request)
			w.Cleanup(flow.Close)
			s.flows = append(s.flows, flow)
		}
	}
	return s
}

func (s sockets) awaitEach(want string, describe func(lab.Result) string) {
	s.w.Helper()
	for i, flow := range s.flows {
		s.w.eventually(func() error {
			if result := flow.Ask(); describe(result) != want {
				return fmt.Errorf("flow %d from %s is %s, want %s", i, result.Client, result, want)
			}
			return nil
		})
	}
}

func (s sockets) awaitPod(pod *lab.Pod) {
	s.w.Helper()
	s.awaitEach(pod.Name, func(r lab.Result) string { return r.Backend })
}

func (s sockets) awaitAll(outcome lab.Outcome) {
	s.w.Helper()
	s.awaitEach(string(outcome), func(r lab.Result) string { return string(r.Outcome) })
}

func TestUDPFlowsFollowAServiceThroughItsLife(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.exposed(ready(w.a1))
		w.start()
		routed := w.openSockets(w.outside, clusterIP(web).over(lab.UDP), balancer.over(lab.UDP), external.over(lab.UDP))
		onNode := w.openSockets(w.outside, nodePort(w.a, web).over(lab.UDP))
		all := sockets{w, append(onNode.flows, routed.flows...)}
		all.awaitPod(w.a1)

		w.setEndpoints(web, as(w.a1, notReady), w.b1.Endpoint)
		all.awaitPod(w.b1)
		w.setEndpoints(web)
		all.awaitAll(lab.Refused)
		w.setEndpoints(web, w.b2.Endpoint)
		all.awaitPod(w.b2)

		w.remove(web)
		onNode.awaitAll(lab.Refused)
		routed.awaitAll(lab.Lost)
	})
}

func TestUDPFlowsFollowChangesMadeDuringDowntime(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		changed, deleted := w.service("changed", ready(w.a1)), w.service("deleted", ready(w.a1), asNodePort)
		proxy := w.start()
		toChanged := w.openSockets(w.client, clusterIP(changed).over(lab.UDP))
		toClusterIP := w.openSockets(w.client, clusterIP(deleted).over(lab.UDP))
		toNodePort := w.openSockets(w.outside, nodePort(w.a, deleted).over(lab.UDP))

		proxy.Kill()
		w.setEndpoints(changed, w.b1.Endpoint)
		w.remove(deleted)
		toCreated := w.openSockets(w.client, clusterIP(w.service("created", ready(w.b2))).over(lab.UDP))
		for _, flows := range []sockets{toChanged, toClusterIP, toNodePort} {
			flows.awaitPod(w.a1)
		}

		w.start()
		toChanged.awaitPod(w.b1)
		toCreated.awaitPod(w.b2)
		toNodePort.awaitAll(lab.Refused)
		toClusterIP.awaitAll(lab.Lost)
	})
}

func TestUDPFlowsFollowChangesMadeWhileWritesFail(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		fault := w.startWithFault(lab.IPv4)
		flows := w.openSockets(w.client, clusterIP(web).over(lab.UDP).only(lab.IPv4))

		fault.on()
		w.setEndpoints(web, w.b1.Endpoint)
		w.awaitLog("Failed to write rules")
		w.awaitSeriesAbove("sluice_backoff_seconds ip_family=IPv4", 0.2)
		flows.awaitPod(w.a1)
		w.expectSeries("sluice_quarantined_services", 0) // The fault is no Service's.

		fault.off()
		flows.awaitPod(w.b1)
		w.awaitSeries("sluice_backoff_seconds", 0)
	})
}

func TestFlowsThatBeganBeforeTheServiceGetThrough(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		// The slices come first, or the connects might rightly be refused.
		w.setEndpoints(lab.Service(w.namespace, "web", corev1.ServiceTypeClusterIP, lab.TCP, lab.UDP), w.b1.Endpoint)
		w.start()
		early := w.openSockets(w.client, external)
		w.bareService("web", withExternalIPs)
		early.awaitPod(w.b1)
	})
}

func TestUnansweredConnectsLeaveARemovedEndpoint(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", []member{vanished(1)}, asNodePort)
		w.start()
		waiting := w.openSockets(w.client, clusterIP(web).over(lab.TCP), nodePort(w.a, web).over(lab.TCP))
		w.setEndpoints(web, w.b1.Endpoint)
		waiting.awaitPod(w.b1)
	})
}

func TestUnansweredConnectsLeaveAnEjectedEndpoint(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", []member{vanished(1)})
		w.start(w.probing()...)
		waiting := w.openSockets(w.client, clusterIP(web).over(lab.TCP))
		w.setEndpoints(web, vanished(1), w.b1.Endpoint)
		waiting.awaitPod(w.b1)
	})
}

func TestHealthyFlowsKeepTheirBackend(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		draining, removed := w.service("draining", ready(w.a1), asNodePort), w.service("removed", ready(w.a1))
		grown := w.service("grown", ready(w.a1))
		w.start()
		load := w.newLoad()
		load.converse(w.outside, nodePort(w.a, draining))
		load.converse(w.client, clusterIP(grown))
		load.converse(w.client, clusterIP(removed).over(lab.TCP))
		stale := w.openSockets(w.client, clusterIP(removed).over(lab.UDP))

		w.setEndpoints(draining, as(w.a1, terminating), w.b1.Endpoint)
		w.setEndpoints(grown, ready(w.a1, w.a2, w.b1, w.b2)...)
		w.setEndpoints(removed, w.b1.Endpoint)
		stale.awaitPod(w.b1)
		load.run()

		w.proxies[w.a].Kill()
		w.remove(removed)
		w.start()
		stale.awaitAll(lab.Lost)
		load.expectOnly(lab.Served)
	})
}

func TestOtherProgramsFlowsStay(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort)
		tcpOnly := w.service("tcp-only", ready(w.a1), func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[:1] })
		w.start()
		stale := w.openSockets(w.client, clusterIP(web).over(lab.UDP))

		// Each differs from a frontend in one of port, address and protocol. Its
		// rule goes again, so that it lives on its conntrack entry alone.
		load := w.newLoad()
		for _, to := range []target{
			at(clusterIP(web).ips, 81), external, at(externalIPs, nodePort(w.a, web).port), clusterIP(tcpOnly),
		} {
			translate := func(action string) {
				for family, ip := range to.ips {
					w.command(family, "-t nat %s PREROUTING -d %s -p udp --dport %d -j DNAT --to-destination %s",
						action, ip, to.port, w.a1.IPs.Port(family, lab.TargetPort))
				}
			}
			translate("-I")
			load.converse(w.client, to.over(lab.UDP))
			translate("-D")
		}

		w.setEndpoints(tcpOnly, w.b1.Endpoint)
		w.setEndpoints(web, w.b1.Endpoint)
		stale.awaitPod(w.b1)
		w.proxies[w.a].Kill()
		w.setEndpoints(web, w.b2.Endpoint)
		w.start()
		stale.awaitPod(w.b2)
		load.expectOnly(lab.Served)
	})
}
