package iptables

import (
	"cmp"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

func pick[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

func randomPlan(t *rapid.T) *plan.Plan {
	nodeIP := netip.MustParseAddr("192.0.2.1")
	p := plan.New(plan.Node{
		Policy: plan.Policy{
			Behavior: plan.BehaviorOf(pick(t, "mode", plan.Modes...)),
			Family:   ipfamily.IPv4, NodeIP: nodeIP, MasqueradeAll: rapid.Bool().Draw(t, "masquerade all"),
			Pods: pick(t, "pods", plan.Detector{Prefix: netip.MustParsePrefix("10.244.0.0/16")},
				plan.Detector{Interface: "veth+"},
				plan.Detector{}, plan.Detector{Prefix: netip.MustParsePrefix("0.0.0.0/0")}),
		},
		Viewpoint: model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here"},
		Addresses: []netip.Addr{nodeIP}, NodePorts: plan.NodePortAddresses{All: true},
		Cluster: model.NodeAddresses{
			Known: true, Addresses: pick(t, "nodes", nil, []netip.Addr{netip.MustParseAddr("198.51.100.2")}),
		},
	})
	service := mt.Service("web", "10.96.0.1", func(s *corev1.Service) {
		s.Spec.Type, s.Spec.Ports[0].NodePort, s.Spec.ExternalIPs = corev1.ServiceTypeLoadBalancer, 30080,
			[]string{"198.51.100.2"}
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "198.51.100.1"}}
		s.Spec.LoadBalancerSourceRanges = pick(t, "ranges", nil, []string{"203.0.113.0/24"},
			[]string{"192.0.2.0/24", "10.244.0.0/16"})
		s.Spec.ExternalTrafficPolicy = pick(t, "external", "", corev1.ServiceExternalTrafficPolicyLocal)
		s.Spec.InternalTrafficPolicy = pick(t, "internal", nil, new(corev1.ServiceInternalTrafficPolicyLocal))
	})
	slice := mt.Slice("web",
		pick(t, "endpoints", []string{"10.244.1.1 on=here", "10.244.2.1 on=x"}, []string{"10.244.2.1 on=x"}, nil)...)
	r := mt.Entry(service, slice).Resolve(p.Node.Viewpoint, nil)
	p.Set(r.Service.Name, r)
	return p
}

// Explain takes its verdicts from the plan, so the rules must do what that says.
func TestTheRulesFollowThePlan(t *testing.T) {
	clients := []plan.Client{
		{Addr: netip.MustParseAddr("10.244.1.7"), Interface: "veth7"},
		{Addr: netip.MustParseAddr("203.0.113.7"), Interface: "eth0"},
		{Addr: netip.MustParseAddr("192.0.2.1"), Node: true},
		{Addr: netip.MustParseAddr("10.244.1.254"), Node: true},
		{Addr: netip.MustParseAddr("198.51.100.1"), Node: true},
	}
	rapid.Check(t, func(t *rapid.T) {
		p := randomPlan(t)
		rendered := New(iptrestore.NFT).preview(p)
		var frontends []plan.Frontend
		for frontend := range p.Frontends() {
			frontends = append(frontends, frontend, plan.Frontend{Addr: frontend.Addr, Port: 22, Protocol: model.TCP})
		}
		for _, frontend := range frontends {
			for _, client := range clients {
				conn := plan.Connection{Frontend: frontend, To: cmp.Or(frontend.Addr, p.Node.NodeIP), From: client}
				got, err := rendered.follow(conn)
				if want := p.Verdict(conn); err != nil || !agree(got, want) {
					t.Fatalf("%v from %+v: the rules give %+v (%v), the plan %+v", frontend, client, got, err, want)
				}
			}
		}
	})
}

func agree(got trace.Result, want plan.Verdict) bool {
	if want.Action != plan.Forward {
		return len(got.Endpoints) == 0 && stops[got.Verdict] == want.Action
	}
	return got.Untranslated == 0 &&
		slices.EqualFunc(got.Endpoints, want.Endpoints, func(e trace.Endpoint, address netip.AddrPort) bool {
			return e.Address == address && e.Masquerade == want.Masquerade
		})
}
