package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/lab"
)

func TestOnlyReadyEndpointsServe(t *testing.T) {
	scenario(t, func(w *world) {
		noConditions := func(e *discoveryv1.Endpoint) { e.Conditions = discoveryv1.EndpointConditions{} }
		web := w.service("web",
			[]member{w.a1.Endpoint, as(w.a2, notReady), as(w.b1, terminating), as(w.b2, noConditions)})
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b2))
		w.expectLeftOut(w.client, clusterIP(web), w.a2, "not ready")
		w.expectLeftOut(w.client, clusterIP(web), w.b1, "terminating")
	})
}

func TestTerminatingEndpointsAreTheLastResort(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", []member{as(w.a1, terminating), as(w.a2, terminating, notReady), w.b1.Endpoint},
			asNodePort, externalLocal)
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		w.expect(w.outside, nodePort(w.a, web), servedBy(w.a1))

		w.setEndpoints(web, as(w.a1, terminating), as(w.a2, terminating, notReady), as(w.b1, terminating))
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))

		w.setEndpoints(web, as(w.a2, terminating, notReady))
		w.settle()
		w.expect(w.client, clusterIP(web), refused)
	})
}

// putExtraSlices gives a Service one more slice per family.
func (w *world) putExtraSlices(service *corev1.Service, suffix string, members ...member) {
	w.Helper()
	for _, family := range lab.Families {
		slice := sliceOf(service, family, members...)
		slice.Name += suffix
		w.putSlice(slice)
	}
}

func TestSlicesAreMergedAndOddOnesIgnored(t *testing.T) {
	scenario(t, func(w *world) {
		secondAddress := func(e *discoveryv1.Endpoint) {
			e.Addresses = append(e.Addresses, w.b2.IPs[lab.FamilyOf(netip.MustParseAddr(e.Addresses[0]))].String())
		}
		web := w.service("web", ready(w.a1))
		w.putExtraSlices(web, "-more", as(w.b1, secondAddress))
		names := lab.Slice(web, "FQDN", discoveryv1.Endpoint{Addresses: []string{"web.example"}})
		w.putSlice(names)
		noNumber := sliceOf(web, lab.IPv4, w.a2.Endpoint)
		noNumber.Name, noNumber.Ports[0].Port, noNumber.Ports[1].Port = "no-number", nil, nil
		w.putSlice(noNumber)
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
	})
}

func TestLeadingZerosAreDecimal(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.bareService("web", func(s *corev1.Service) { s.Spec.ExternalIPs = []string{"203.000.113.002"} })
		w.putSlice(lab.Slice(web, lab.IPv4, discoveryv1.Endpoint{Addresses: []string{"010.244.001.002"}}))
		w.start()

		w.expect(w.outside, external.only(lab.IPv4), masqueradedTo(w.b1))
	})
}

func TestTheReadyCopyOfAnEndpointWins(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", []member{w.a1.Endpoint, as(w.b1, notReady), w.b2.Endpoint})
		w.putExtraSlices(web, "-more", as(w.a1, terminating), w.b1.Endpoint)
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1, w.b2))
	})
}

func hints(zone, node string) func(*discoveryv1.Endpoint) {
	return func(e *discoveryv1.Endpoint) {
		e.Hints = &discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: zone}}}
		if node != "" {
			e.Hints.ForNodes = []discoveryv1.ForNode{{Name: node}}
		}
	}
}

func (w *world) setZone(zone string) {
	w.Helper()
	w.updateNode(func(n *corev1.Node) { n.Labels[corev1.LabelTopologyZone] = zone })
}

func TestZoneHints(t *testing.T) {
	scenario(t, func(w *world) {
		east, west := hints("east", ""), hints("west", "")
		w.setZone("east")
		web := w.service("web", []member{as(w.a1, west), as(w.b1, east), as(w.b2, notReady)}, asNodePort, externalLocal)
		partly := w.service("partly", []member{w.a1.Endpoint, as(w.b1, east)})
		leaving := w.service("leaving", []member{as(w.a1, west, terminating), as(w.b1, east, terminating)})
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		w.expectLeftOut(w.client, clusterIP(web), w.a1, "other zone")
		w.expect(w.outside, nodePort(w.a, web), servedBy(w.a1))
		w.expect(w.client, clusterIP(partly), servedBy(w.a1, w.b1))
		w.expect(w.client, clusterIP(leaving), servedBy(w.a1, w.b1))

		w.setZone("west")
		w.await(w.client, clusterIP(web), servedBy(w.a1))
		w.setZone("north")
		w.await(w.client, clusterIP(web), servedBy(w.a1, w.b1))
	})
}

func TestNodeHints(t *testing.T) {
	scenario(t, func(w *world) {
		w.setZone("east")
		here := w.service("here", []member{as(w.a1, hints("west", w.a.Name)), as(w.b1, hints("east", w.b.Name))})
		elsewhere := w.service("elsewhere",
			[]member{as(w.b1, hints("east", w.b.Name)), as(w.b2, hints("west", w.b.Name))})
		w.start()

		w.expect(w.client, clusterIP(here), servedBy(w.a1))
		w.expect(w.client, clusterIP(elsewhere), servedBy(w.b1))
	})
}

// spread counts where many connections arrive.
func (w *world) spread(to target, connections int) map[netip.Addr]int {
	w.Helper()
	counts := map[netip.Addr]int{}
	for _, result := range burst(w.client, to.over(lab.TCP), connections) {
		w.must(result.Err)
		counts[result.Endpoint.Addr()]++
	}
	return counts
}

func TestChoiceIsUniform(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.a2, w.b1, w.b2))
		w.putExtraSlices(web, "-twice", w.b1.Endpoint)
		w.start()

		counts := w.spread(clusterIP(web).only(lab.IPv4), 2000)
		for _, pod := range []*lab.Pod{w.a1, w.a2, w.b1, w.b2} {
			if n := counts[pod.IPs[lab.IPv4]]; n < 380 || n > 620 { // Six standard deviations.
				w.Errorf("%s got %d of 2000 connections, want about 500", pod.Name, n)
			}
		}
		w.must(w.checkEvenShares(clusterIP(web).only(lab.IPv4), 4))
	})
}

func TestEachOfHundredsOfEndpointsServes(t *testing.T) {
	scenario(t, func(w *world) {
		const endpoints = 300
		w.must(w.b1.Attract(netip.MustParsePrefix("10.245.0.0/16")))
		web := w.bareService("web", func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[:1] })
		slice := lab.Slice(web, lab.IPv4)
		for i := range endpoints {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{
				Addresses: []string{fmt.Sprintf("10.245.%d.%d", i/100, 1+i%100)}, NodeName: &w.b.Name,
			})
		}
		w.putSlice(slice)
		w.start()

		// Chance alone leaves one out once in a hundred million runs.
		if got := len(w.spread(clusterIP(web).only(lab.IPv4), 24*endpoints)); got != endpoints {
			w.Errorf("%d endpoints served, want %d", got, endpoints)
		}
		w.must(w.checkEvenShares(clusterIP(web).only(lab.IPv4), endpoints))
	})
}

func TestUDPFlowLeavesARemovedEndpoint(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start()
		flows := w.openFlows(w.client, clusterIP(web).over(lab.UDP))

		w.setEndpoints(web, w.b1.Endpoint)
		for _, flow := range flows {
			w.eventually(func() error {
				if result := flow.Ask(); result.Backend != w.b1.Name {
					return fmt.Errorf("the flow is %s, want b1", result)
				}
				return nil
			})
		}
	})
}
