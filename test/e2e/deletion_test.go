package e2e

import (
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

var fixedPorts atomic.Int32

// onFixedPort makes a NodePort Service on a port from the bottom of the range,
// which the API server hands to nobody else while other ports are free.
func onFixedPort() edit {
	port := 30000 + fixedPorts.Add(1)%80
	return func(s *corev1.Service) {
		asNodePort(s)
		for i := range s.Spec.Ports {
			s.Spec.Ports[i].NodePort = port
		}
	}
}

func withFinalizer(s *corev1.Service) { s.Finalizers = []string{"example.com/hold"} }
func dropFinalizer(s *corev1.Service) { s.Finalizers = nil }

// expectRelease checks that a way of getting rid of a NodePort Service takes its
// rules, chains and sockets along, and that another Service can have the port.
func expectRelease(w *world, getRidOf func(*corev1.Service), edits ...edit) {
	w.start()
	w.settle()
	baseline := w.restingTables("nat", "filter")
	onPort := onFixedPort()
	web := w.service("web", ready(w.a1, w.b1), append(edits, onPort)...)
	port := nodePort(w.a, web)
	w.settle()
	w.expect(w.outside, port, masqueradedTo(w.a1, w.b1))

	getRidOf(web)
	w.settle()
	w.expect(w.outside, port, closedPort)
	w.must(w.checkHeld(port.port, false))
	w.awaitTables(baseline, "nat", "filter")

	w.service("heir", ready(w.b2), onPort)
	w.settle()
	w.expect(w.outside, port, masqueradedTo(w.b2))
}

func TestReleaseByDelete(t *testing.T) {
	scenario(t, func(w *world) { expectRelease(w, w.remove) })
}

func TestReleaseByDroppingTheLastFinalizer(t *testing.T) {
	scenario(t, func(w *world) {
		expectRelease(w, func(web *corev1.Service) {
			w.remove(web)
			w.settle()
			w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
			w.update(web, dropFinalizer)
		}, withFinalizer)
	})
}

func TestReleaseByADeleteInAWatchGap(t *testing.T) {
	scenario(t, func(w *world) {
		expectRelease(w, func(web *corev1.Service) {
			w.view.Cut()
			w.remove(web)
			w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
			w.view.Resume()
		})
	})
}

func TestReleaseByATypeChange(t *testing.T) {
	scenario(t, func(w *world) {
		expectRelease(w, func(web *corev1.Service) {
			port := nodePort(w.a, web)
			w.update(web, func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeClusterIP })
			w.settle()
			w.expect(w.outside, port, closedPort)
			w.must(w.checkHeld(port.port, false))
			w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))

			w.update(web, func(s *corev1.Service) {
				s.Spec = corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "web.example"}
			})
		})
	})
}

func TestReleaseByRecreationInAWatchGap(t *testing.T) {
	scenario(t, func(w *world) {
		expectRelease(w, func(web *corev1.Service) {
			w.view.Cut()
			w.remove(web)
			again := w.service("web", ready(w.b2))
			w.view.Resume()
			w.settle()
			w.expect(w.client, clusterIP(web), unserved)
			w.expect(w.outside, nodePort(w.a, web), closedPort)
			w.expect(w.client, clusterIP(again), servedBy(w.b2))
			w.remove(again)
		})
	})
}

func TestAPortPassesStraightToAnotherService(t *testing.T) {
	scenario(t, func(w *world) {
		onPort := onFixedPort()
		web := w.service("web", ready(w.a1), onPort)
		w.start()

		w.view.Cut() // The proxy learns of both changes at once.
		w.remove(web)
		heir := w.service("heir", ready(w.b2), onPort)
		w.view.Resume()
		w.settle()
		w.expect(w.outside, nodePort(w.a, heir), masqueradedTo(w.b2))
		w.must(w.checkHeld(nodePort(w.a, heir).port, w.isSluice(w.a)))
	})
}

func TestSlicesOfAnEarlierServiceServeUntilTheNewOneHasItsOwn(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start()

		w.remove(web)
		web = w.bareService("web")
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.a1))

		own := sliceOf(web, lab.IPv4)
		own.Name += "-own"
		w.putSlice(own)
		w.settle()
		w.expect(w.client, clusterIP(web).only(lab.IPv4), refused)
		w.expect(w.client, clusterIP(web).only(lab.IPv6), servedBy(w.a1))
		w.expectLeftOut(w.client, clusterIP(web), w.a1, "slice of an earlier Service")

		w.putExtraSlices(web, "-new", w.b1.Endpoint)
		unowned := web.DeepCopy()
		unowned.UID = ""
		w.putExtraSlices(unowned, "-unowned", w.b2.Endpoint)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.b1, w.b2))

		w.must(w.slices().DeleteCollection(w.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
		w.settle()
		w.expect(w.client, clusterIP(web), refused)
	})
}

func TestRoundsOfDeletionLeakNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		onPort := onFixedPort()
		round := func() {
			web := w.service("web", ready(w.b1), onPort, withFinalizer)
			port := nodePort(w.a, web).over(lab.TCP)
			w.awaitOutcome(port, lab.Served)
			w.remove(web)
			w.update(web, dropFinalizer)
			w.awaitOutcome(port, lab.Refused)
		}
		w.start()
		w.settle()
		rules := w.restingTables("nat", "filter")
		round() // Some goroutines start with their first use.
		w.settle()
		baseline := w.usage()

		for range 200 {
			round()
		}
		w.awaitTables(rules, "nat", "filter")
		w.awaitUsage(baseline)
	})
}
