package model_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	mt "github.com/sluice/sluice/internal/model/modeltest"
)

func TestSourceRangesRestrictBothFamilies(t *testing.T) {
	for ranges, want := range map[string]string{
		"":                                   "all",
		"2001:db8::/32":                      "[]",
		"2001:db8::/32 10.0.0.0/8":           "[10.0.0.0/8]",
		"2001:db8::/32 0.0.0.0/0":            "all",
		"::/0":                               "all",
		"::/0 10.0.0.0/8":                    "[10.0.0.0/8]",
		"8000::/1 ::/2 ::/3 4000::/2":        "all",
		"8000::/1 ::/2":                      "[]",
		"::/1":                               "[]",
		"128.0.0.0/1 0.0.0.0/1":              "all",
		"nonsense":                           "[]",
		"nonsense 10.0.0.0/8 10.0.0.0/33 ::": "[10.0.0.0/8]",
	} {
		service := mt.Service("web", "10.96.0.1 fd00::1", func(s *corev1.Service) {
			s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, strings.Fields(ranges)
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.1"}}
		})
		r, got := mt.Entry(service).Resolve(here, nil), "all"
		if r.RestrictsSources {
			got = fmt.Sprint(r.SourceRanges)
		}
		if got != want || r.Closed() != (want == "[]") {
			t.Errorf("the ranges %q admit %s in IPv4 (closed: %t), want %s", ranges, got, r.Closed(), want)
		}
	}
}
