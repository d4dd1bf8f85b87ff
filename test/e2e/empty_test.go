package e2e

import (
	"fmt"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestEmptyServicesRefuse(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(nil)
		w.start()

		for _, from := range w.places() {
			w.expect(from, clusterIP(web), refused)
			w.expect(from, nodePort(w.a, web), refused)
			// Upstream has no rule for these on the node's own way out.
			if from != w.a.Namespace || w.isSluice(w.a) {
				w.expect(from, balancer, refused)
				w.expect(from, external, refused)
			}
		}
	})
}

func TestEmptyServicesRefuseEveryOneOfThousandsOfConnects(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.limitICMP()
		web := w.exposed(nil)
		w.start()
		w.settle()
		baseline := w.usage()

		for _, from := range w.places() {
			for frontend, count := range map[*target]int{
				new(nodePort(w.a, web)): 5000, new(clusterIP(web)): 500, &balancer: 500, &external: 500,
			} {
				if err := tally(burst(from, frontend.over(lab.TCP), count)).Only(lab.Refused); err != nil {
					w.Errorf("%s to %v: %v", from.Name, frontend.ips, err)
				}
			}
		}
		w.awaitNoConnections(nodePort(w.a, web).port)
		w.awaitUsage(baseline)
	})
}

// limitICMP gives node a the kernel's usual limits on ICMP errors.
func (w *world) limitICMP() {
	w.Helper()
	w.must(w.a.Sysctl("net/ipv4/icmp_ratemask=6168", "net/ipv6/icmp/ratemask=0-1,3-127"))
}

func TestAFlippingNodePortServesOrRefuses(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.limitICMP()
		web := w.service("web", nil, asNodePort)
		port := nodePort(w.a, web).over(lab.TCP)
		w.start()
		load := w.newLoad()
		for _, from := range w.places() {
			load.connect(from, port)
		}

		for flip := range 100 {
			members, want := ready(w.b1), lab.Served
			if flip%2 == 1 {
				members, want = nil, lab.Refused
			}
			w.setEndpoints(web, members...)
			w.awaitOutcome(port, want)
		}
		load.expectOnly(lab.Served, lab.Refused)
		w.awaitNoConnections(port.port)
	})
}

// awaitOutcome asks from outside until a port has flipped. On the way it, too,
// may only be served or refused.
func (w *world) awaitOutcome(to target, want lab.Outcome) {
	w.Helper()
	for _, request := range to.requests() {
		w.eventually(func() error {
			result := w.outside.Ask(request)
			if result.Outcome != lab.Served && result.Outcome != lab.Refused {
				w.Fatalf("%s was %s on its way to %s", request, result, want)
			}
			if result.Outcome != want {
				return fmt.Errorf("%s was %s, want %s", request, result, want)
			}
			return nil
		})
	}
}
