package ipvs

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	lvs "github.com/cloudflare/ipvs"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// weights has those of a virtual service's real servers, by their addresses.
type weights map[string]uint32

// oneService stands in for a table with one virtual service, as few test machines have IPVS.
// make test-neighbours has the real one, with kube-proxy.
type oneService struct {
	lvs.Client
	frontend plan.Frontend
	flags    lvs.Flags
	weights  weights
}

func (o *oneService) UpdateService(s lvs.Service) error {
	o.flags = s.Flags
	return nil
}

func (o *oneService) UpdateDestination(_ lvs.Service, d lvs.Destination) error {
	o.weights[d.Address.String()] = d.Weight
	return nil
}

func (o *oneService) RemoveDestination(_ lvs.Service, d lvs.Destination) error {
	delete(o.weights, d.Address.String())
	return nil
}

// read gives each real server an open connection.
func (o *oneService) read() VirtualService {
	v := VirtualService{Frontend: o.frontend, id: lvs.Service{Flags: o.flags}}
	for text, weight := range o.weights {
		addr := netip.MustParseAddr(text)
		v.Servers = append(v.Servers, RealServer{
			Addr: netip.AddrPortFrom(addr, 8080), Weight: int(weight), Connections: 1,
			id: lvs.Destination{Address: addr, Weight: weight},
		})
	}
	return v
}

// drain takes one step, on a node that serves NodePorts only on 192.0.2.1.
func (o *oneService) drain(t *testing.T, entry model.Entry) {
	t.Helper()
	nodeIP := netip.MustParseAddr("192.0.2.1")
	node := plan.Node{
		Policy:    plan.Policy{Family: ipfamily.IPv4, Behavior: plan.BehaviorOf(plan.ModeIPVS), NodeIP: nodeIP},
		Viewpoint: model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here"},
		NodePorts: plan.NodePortAddresses{Only: []netip.Addr{nodeIP}},
	}
	p := plan.New(node)
	p.Set(entry.Service.Name, entry.Resolve(node.Viewpoint, nil))
	listed := func(c plan.Claim) []model.Description { return entry.Describe(c.Port.ServicePort, node.Viewpoint) }
	s := step{Drain: Drain{Limit: time.Hour, Listed: listed}, table: table{o}, left: report.Drain{Since: time.Now()}}
	if open, err := s.service(o.read(), owner{plan: p}); err != nil || open != len(o.weights) {
		t.Fatalf("%d connections stay (%v), want one for each of %v", open, err, o.weights)
	}
}

func tcp(frontend string) plan.Frontend {
	at := netip.MustParseAddrPort(frontend)
	return plan.Frontend{Addr: at.Addr(), Port: at.Port(), Protocol: model.TCP}
}

// kube-proxy 1.25 never raises a weight, so each server that it would use must have its own.
func TestTheDrainLeavesWeightsThatARollbackCanUse(t *testing.T) {
	const a, b = "10.0.0.1", "10.0.0.2"
	balancer := func(s *corev1.Service) {
		s.Spec.Type, s.Spec.Ports[0].NodePort = corev1.ServiceTypeLoadBalancer, 30080
		s.Spec.LoadBalancerSourceRanges = []string{"198.51.100.0/24"}
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.1"}}
	}
	local := func(s *corev1.Service) { s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal) }
	for name, c := range map[string]struct {
		frontend  string
		edit      func(*corev1.Service)
		endpoints []string
		want      weights
	}{
		"ready":               {"10.96.0.1:80", balancer, []string{a, b}, weights{a: 1, b: 1}},
		"one is not ready":    {"10.96.0.1:80", balancer, []string{a, b + " unready"}, weights{a: 1, b: 0}},
		"one has left":        {"10.96.0.1:80", balancer, []string{a}, weights{a: 1}},
		"none is ready":       {"10.96.0.1:80", balancer, []string{a + " unready"}, weights{a: 0}},
		"the last resort":     {"10.96.0.1:80", balancer, []string{a + " draining"}, weights{a: 1}},
		"none is local":       {"10.96.0.1:80", local, []string{a + " on=there"}, weights{a: 0}},
		"source ranges":       {"203.0.113.1:80", balancer, []string{a}, weights{a: 1}},
		"a NodePort":          {"192.0.2.1:30080", balancer, []string{a}, weights{a: 1}},
		"not on that address": {"192.0.2.2:30080", balancer, []string{a}, weights{a: 0}},
	} {
		entry := mt.Entry(mt.Service("web", "10.96.0.1", c.edit), mt.Slice("web", c.endpoints...))
		for author, weight := range map[string]uint32{"kube-proxy": 1, "an earlier release's drain": 0} {
			t.Run(name+", after "+author, func(t *testing.T) {
				table := &oneService{
					frontend: tcp(c.frontend), flags: lvs.ServicePersistent,
					weights: weights{a: weight, b: weight},
				}
				if got := writtenByKubeProxy(table.read()); got != (author == "kube-proxy") {
					t.Errorf("a new drain begins: %t", got)
				}
				table.drain(t, entry)
				if !maps.Equal(table.weights, c.want) {
					t.Errorf("the weights are %v, want %v", table.weights, c.want)
				}
				if writtenByKubeProxy(table.read()) || table.flags&lvs.ServicePersistent == 0 {
					t.Errorf("with the flags %v, the next step begins a new drain, or affinity is lost", table.flags)
				}
			})
		}
	}
}
