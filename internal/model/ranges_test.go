package model_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func TestRangesThatLeaveAFamilyOpen(t *testing.T) {
	for _, c := range []struct {
		ingress, ranges string
		want            bool
	}{
		{"203.0.113.1", "2001:db8::/32", true},
		{"203.0.113.1", "2001:db8::/32 10.0.0.0/8", false},
		{"203.0.113.1", "2001:db8::/32 0.0.0.0/0", false},
		{"203.0.113.1", "::/0", false},
		{"203.0.113.1", "", false},
		{"2001:db8::1", "2001:db8::/32", false},
	} {
		service := mt.Service("web", "10.96.0.1 fd00::1", func(s *corev1.Service) {
			s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, strings.Fields(c.ranges)
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: c.ingress}}
		})
		if got := mt.Entry(service).Resolve(here, nil).LeftOpen(); got != c.want {
			t.Errorf("%s with the ranges %q: left open in IPv4 is %t", c.ingress, c.ranges, got)
		}
	}
}
