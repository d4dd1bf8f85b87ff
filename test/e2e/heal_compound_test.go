package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// These scenarios have a change come in the midst of another fault.

func TestUDPFlowsLeaveAnEndpointThatOnlyAFailedWriteAdded(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		falsely := w.newFalseFailure()
		w.startWrapped(falsely.dir, neverCompare)
		w.settle()
		to := clusterIP(web).over(lab.UDP).only(lab.IPv4)

		falsely.on()
		w.setEndpoints(web, w.b1.Endpoint)
		w.awaitLog("Failed to write rules")
		flows := w.openSockets(w.client, to)
		flows.awaitPod(w.b1)

		w.setEndpoints(web, w.b2.Endpoint)
		w.await(w.client, clusterIP(web).only(lab.IPv6), servedBy(w.b2))
		falsely.off()
		flows.awaitPod(w.b2)
	})
}

// The kernel has the write, but the proxy dies without knowing that, and so before any of its effects.
func TestAKillBetweenACommitAndItsEffectsStrandsNoFlow(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		falsely := w.newFalseFailure()
		proxy := w.startWrapped(falsely.dir, neverCompare)
		w.settle()
		flows := w.openSockets(w.client, clusterIP(web).over(lab.UDP).only(lab.IPv4))
		flows.awaitPod(w.a1)

		falsely.on()
		w.setEndpoints(web, w.b1.Endpoint)
		w.awaitLog("Failed to write rules")
		proxy.Kill()
		w.start()
		flows.awaitPod(w.b1)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func TestUDPFlowsLeaveAServiceDeletedBeforeTheFirstWriteWorks(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web, other := w.service("web", ready(w.a1)), w.service("other", ready(w.a1))
		proxy := w.start()
		flows := w.openSockets(w.client, clusterIP(web).over(lab.UDP).only(lab.IPv4))
		proxy.Kill()

		w.setEndpoints(other, w.a2.Endpoint)
		poison := w.newFaultInServices(w.a2)
		poison.on()
		options := w.options()
		options.PathFirst = poison.dir
		w.launch(w.a, options)
		w.awaitLog("Failed to write rules")
		w.remove(web)
		w.await(w.client, clusterIP(web).only(lab.IPv6), unserved)
		flows.awaitPod(w.a1)

		poison.off()
		flows.awaitAll(lab.Lost)
	})
}

func TestAServiceWithoutItsAffinityFollowsARollout(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), affinity(3600))
		poison := w.newPoison(withAffinity)
		poison.on()
		w.startWrapped(poison.dir)
		w.expect(w.client, clusterIP(web), servedBy(w.a1))

		w.setEndpoints(web, w.b1.Endpoint)
		w.await(w.client, clusterIP(web), servedBy(w.b1))
		w.expectSeries("sluice_quarantined_services", 2)
	})
}

func TestARejectedServiceLetsItsFlowsDrain(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)
		flows := w.openSockets(w.client, clusterIP(web).over(lab.UDP))
		w.setEndpoints(web, ready(w.a1, w.b1)...)
		w.settle()

		poison.on()
		w.setEndpoints(web, as(w.a1, terminating), w.a2.Endpoint, w.b1.Endpoint)
		w.awaitSeries("sluice_quarantined_services", 2)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		flows.awaitPod(w.a1)

		w.setEndpoints(web, ready(w.a2, w.b1)...)
		flows.awaitPod(w.b1)
	})
}

func TestARejectedServiceLetsGoOfAnAddress(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		old := w.service("old", ready(w.b1), withExternalIPs)
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)
		poison.on()
		w.setEndpoints(old, ready(w.a2, w.b1)...)
		w.awaitSeries("sluice_quarantined_services", 2)

		w.update(old, func(s *corev1.Service) { s.Spec.ExternalIPs, s.Spec.ExternalTrafficPolicy = nil, "" })
		w.service("young", ready(w.b2), withExternalIPs)
		w.await(w.client, external, masqueradedTo(w.b2))
		w.expect(w.client, clusterIP(old), servedBy(w.b1))
		w.expectSeries("sluice_quarantined_services", 2)
	})
}
