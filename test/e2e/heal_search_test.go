package e2e

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

func TestRejectedServicesHoldUpNobodyAndReturnTogether(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const rejected = 8
		good, steady := w.service("good", ready(w.b1)), w.service("steady", ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)
		load := w.newLoad()
		load.connect(w.client, clusterIP(steady))
		// Not UDP: b1 will leave, and a reply on its way is lost with the flows to it.
		load.connect(w.client, clusterIP(good).over(lab.TCP))

		poison.on()
		var last *corev1.Service
		for i := range rejected {
			last = w.service(fmt.Sprint("bad", i), ready(w.a2))
		}
		innocent := w.service("innocent", ready(w.a1))
		w.setEndpoints(good, w.b2.Endpoint)
		w.await(w.client, clusterIP(good), servedBy(w.b2))
		w.await(w.client, clusterIP(innocent), servedBy(w.a1))
		w.awaitSeries("sluice_quarantined_services", 2*rejected)
		w.await(w.client, clusterIP(last), refused)

		const rewrites = "sluice_writes_total ip_family=IPv4 kind=rewrite"
		w.settle()
		before := w.series(rewrites)
		poison.off()
		w.awaitSeries("sluice_quarantined_services", 0)
		w.expect(w.client, clusterIP(last), servedBy(w.a2))
		if got := w.series(rewrites) - before; got > 3 { // The first to pass, the others, and one of settle's.
			w.Errorf("%d Services returned in %v writes", rejected, got)
		}
		load.expectOnly(lab.Served)
	})
}

func TestARejectedServiceCanTightenItsSourceRanges(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.exposed(ready(w.b1))
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)
		poison.on()
		w.setEndpoints(web, ready(w.a2, w.b1)...)
		w.awaitSeries("sluice_quarantined_services", 2)
		w.expect(w.client, balancer, masqueradedTo(w.b1))

		w.update(web, sourceRanges("192.0.2.100/32", "2001:db8::100/128"))
		w.await(w.client, balancer, dropped)
		w.expect(w.outside, balancer, masqueradedTo(w.b1))

		w.update(web, sourceRanges("198.51.100.0/24", "2001:db8:ffff::/48"))
		w.await(w.outside, balancer, dropped)
		w.expectSeries("sluice_quarantined_services", 2)
	})
}

func TestAChangeThatCameWithRejectedOnesGoesFirst(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const rejected = 6
		var bad []*corev1.Service
		for i := range rejected {
			bad = append(bad, w.service(fmt.Sprint("bad", i), ready(w.b1)))
		}
		innocent := w.service("innocent", ready(w.b1)) // Last by name.
		poison := w.newPoison(leadingTo(w.a2))
		w.startWrapped(poison.dir)

		w.view.Cut() // So that one write has them all.
		poison.on()
		for _, service := range bad {
			w.setEndpoints(service, ready(w.a2, w.b1)...)
		}
		w.setEndpoints(innocent, w.b2.Endpoint)
		w.view.Resume()
		w.await(w.client, clusterIP(innocent), servedBy(w.b2))
		w.awaitSeries("sluice_quarantined_services", 2*rejected)

		// A restart sets them aside again, with the endpoints that they have.
		load := w.newLoad()
		load.connect(w.client, clusterIP(bad[0]))
		w.startWrapped(poison.dir)
		w.expectSeries("sluice_quarantined_services", 2*rejected)
		load.expectOnly(lab.Served)
	})
}
