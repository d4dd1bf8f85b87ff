package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

func TestAnExternalIPDoesNotTakeAnEmptyLoadBalancersAddress(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.service("other", ready(w.b2), func(s *corev1.Service) { s.Spec.ExternalIPs = balancerIPs.Strings() })
		bank := w.exposed(nil, sourceRanges("192.0.2.100/32", "2001:db8::100/128"))
		w.start()
		w.expect(w.client, balancer, refused)

		w.setEndpoints(bank, w.b1.Endpoint)
		w.settle()
		w.expect(w.outside, balancer, masqueradedTo(w.b1))
		w.expect(w.client, balancer, dropped)
	})
}

func TestSourceRangesThatLeaveAFamilyOpenAreReported(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.exposed(ready(w.b1), sourceRanges("192.0.2.100/32"))
		w.start()
		w.expect(w.client, balancer.only(lab.IPv6), masqueradedTo(w.b1))
		w.awaitLog(`open to all in this IP family.*IPv6.*/web"`)
		w.awaitFullReport("web as open in IPv6", func(s report.Status) bool {
			return len(s.LeftOpen) == 1 && s.LeftOpen[0] == report.LeftOpen{Service: w.namespace + "/web", Family: "IPv6"}
		})
		w.awaitCommand(0, "Left open", "status")
		w.awaitCommand(0, "none of the Service's loadBalancerSourceRanges is IPv6", "explain", balancerIPs.Port(lab.IPv6, lab.ServicePort).String())

		w.update(web, sourceRanges("192.0.2.100/32", "2001:db8::100/128"))
		w.awaitFullReport("nothing left open", func(s report.Status) bool { return len(s.LeftOpen) == 0 })
	})
}
