package e2e

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// A pod on the host's network must be able to bind its port at every restart.
func TestATargetPortOnTheHostIsNotHeld(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		edge := w.service("edge", ready(w.b1), asNodePort)
		port := nodePort(w.a, edge)
		w.start()
		w.must(w.checkHeld(port.port, true))

		// Only the slices tell the number of a named port.
		w.update(edge, func(s *corev1.Service) {
			for i := range s.Spec.Ports {
				s.Spec.Ports[i].TargetPort = intstr.FromString("edge")
			}
		})
		host := &lab.Pod{Namespace: w.a.Namespace, Node: w.a}
		for _, family := range lab.Families {
			slice := sliceOf(edge, family, host.Endpoint)
			for i := range slice.Ports {
				slice.Ports[i].Port = &port.port
			}
			w.putSlice(slice)
		}
		w.awaitFullReport("the port as spared", func(s report.Status) bool {
			return len(s.Ports.Spared) == 2 && s.Ports.Held == 0
		})
		w.eventually(func() error { return w.checkHeld(port.port, false) })

		w.start()
		w.must(w.checkHeld(port.port, false))
		server, err := w.a.Serve(port.port)
		w.must(err)
		w.expectAnswerFrom(w.a.Namespace, w.outside, port)
		server.Close()

		w.setEndpoints(edge) // As between two pods.
		w.settle()
		w.must(w.checkHeld(port.port, false))

		w.update(edge, func(s *corev1.Service) {
			for i := range s.Spec.Ports {
				s.Spec.Ports[i].TargetPort = intstr.FromInt32(lab.TargetPort)
			}
		})
		// Not by binding it: Sluice would leave the port to a test that had it just then.
		w.awaitFullReport("the port as held", func(s report.Status) bool { return s.Ports.Held == 2*socketsPerPort })
		w.must(w.checkHeld(port.port, true))
	})
}

func TestAListedPortIsServedAndNeverHeld(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		listed := nodePort(w.a, w.service("listed", ready(w.b1), asNodePort))
		other := nodePort(w.a, w.service("other", ready(w.b1), asNodePort))
		w.start(fmt.Sprint("--nodeport-never-hold=80-90,", listed.port))
		w.must(w.checkHeld(listed.port, false))
		w.must(w.checkHeld(other.port, true))
		w.expect(w.outside, listed, masqueradedTo(w.b1))
	})
}
