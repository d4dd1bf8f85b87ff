package reconciler

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestSourceRangesOnlyTighten(t *testing.T) {
	resolve := func(ranges string) *model.Resolved {
		return mt.Entry(mt.Service("web", "10.96.0.1", func(s *corev1.Service) {
			s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, strings.Fields(ranges)
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.1"}}
		})).Resolve(model.Viewpoint{Family: ipfamily.IPv4}, nil)
	}
	admitted := func(r *model.Resolved) string { return fmt.Sprint(r.RestrictsSources, r.SourceRanges) }
	const nobody = "2001:db8::/32"
	for _, c := range []struct{ good, wanted, want string }{
		{"", "", ""},
		{"", "10.0.0.0/8", "10.0.0.0/8"},
		{"10.0.0.0/8", "", "10.0.0.0/8"},
		{"10.0.0.0/8 10.1.0.0/16", "10.1.0.0/16 10.0.0.0/8", "10.0.0.0/8 10.1.0.0/16"},
		{"10.0.0.0/8", "10.1.0.0/16 192.0.2.0/24", "10.1.0.0/16"},
		{"10.1.0.0/16 192.0.2.0/24", "10.0.0.0/8", "10.1.0.0/16"},
		{"10.0.0.0/8", "192.0.2.0/24", "192.0.2.0/24"},
		{"", nobody, nobody},
		{"10.0.0.0/8", nobody, nobody},
		{nobody, "", nobody},
		{nobody, "10.0.0.0/8", nobody},
	} {
		kept := HeldBack(resolve(c.good), resolve(c.wanted))
		if got, want := admitted(kept), admitted(resolve(c.want)); got != want {
			t.Errorf("from %q to %q: got %s, want %s", c.good, c.wanted, got, want)
		}
	}
}
