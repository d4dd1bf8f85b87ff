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

func TestSourceRangesHoldForABalancerAddressInExternalIPs(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.exposed(ready(w.b1), sourceRanges("192.0.2.100/32", "2001:db8::100/128"), func(s *corev1.Service) {
			s.Spec.ExternalIPs = append(externalIPs.Strings(), balancerIPs.Strings()...)
		})
		w.start()
		w.expect(w.outside, balancer, masqueradedTo(w.b1))
		w.expect(w.client, balancer, dropped)
		w.expect(w.client, external, masqueradedTo(w.b1))
	})
}

func TestSourceRangesRestrictBothFamilies(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.exposed(ready(w.b1), sourceRanges("192.0.2.100/32"))
		for _, mode := range []string{"ipvs", "iptables"} {
			w.start("--proxy-mode=" + mode)
			w.expect(w.outside, balancer.only(lab.IPv4), masqueradedTo(w.b1))
			w.expect(w.outside, balancer.only(lab.IPv6), dropped)
			w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
		}
		w.awaitLog(`admits nobody in this IP family.*IPv6.*/web"`)
		w.awaitFullReport("web as closed in IPv6", func(s report.Status) bool {
			return len(s.Closed) == 1 && s.Closed[0] == report.Closed{Service: w.namespace + "/web", Family: "IPv6"}
		})
		w.awaitCommand(0, "admits nobody there", "status")

		w.update(web, sourceRanges("0.0.0.0/0"))
		w.awaitFullReport("nothing closed", func(s report.Status) bool { return len(s.Closed) == 0 })
		w.expect(w.outside, balancer, masqueradedTo(w.b1))
	})
}
