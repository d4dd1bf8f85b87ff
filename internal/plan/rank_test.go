package plan_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const contestedIP = "203.0.113.9"

// claimant resolves a Service that wants contestedIP in the ways that words say.
func claimant(name string, created int64, words string) *model.Resolved {
	service, slice := mt.Service(name, "10.96.0.1"), mt.Slice(name, "10.0.0.1")
	service.CreationTimestamp = metav1.Unix(created, 0)
	for word := range strings.FieldsSeq(words) {
		switch word {
		case "cluster":
			service.Spec.ClusterIPs = []string{contestedIP}
		case "external":
			service.Spec.ExternalIPs = []string{contestedIP}
		case "balancer":
			service.Spec.Type = corev1.ServiceTypeLoadBalancer
			service.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: contestedIP}}
		case "empty":
			slice.Endpoints = nil
		default:
			service.Spec.Type, service.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, []string{word}
		}
	}
	return mt.Entry(service, slice).Resolve(model.Viewpoint{Family: ipfamily.IPv4}, nil)
}

func TestWhoGetsAContestedAddress(t *testing.T) {
	for _, c := range []struct{ old, young, want string }{
		{"balancer", "cluster empty", "young"},
		{"balancer empty", "external", "old"},
		{"external", "balancer", "young"},
		{"external", "balancer empty", "young"},
		{"balancer", "balancer 10.0.0.0/8", "old"},
		{"balancer empty", "balancer", "young"},
		{"balancer empty 10.0.0.0/8", "balancer", "old"},
		{"balancer empty 10.0.0.0/8", "balancer external", "old"},
		{"balancer empty 0.0.0.0/0", "balancer", "young"},
		{"external", "external", "old"},
		{"external empty", "external", "young"},
		{"external empty 10.0.0.0/8", "external", "young"}, // Ranges never guard an externalIP.
	} {
		services := []*model.Resolved{claimant("old", 1, c.old), claimant("young", 2, c.young)}
		for range 2 {
			slices.Reverse(services)
			p := plan.New(plan.Node{})
			for _, r := range services {
				p.Set(r.Service.Name, r)
			}
			got, _ := p.Winner(plan.Frontend{Addr: netip.MustParseAddr(contestedIP), Port: 80, Protocol: model.TCP})
			if got.Service.Name.Name != c.want {
				t.Errorf("old %q and young %q: %s wins, want %s", c.old, c.young, got.Service.Name.Name, c.want)
			}
		}
	}
}
