package proxier

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/host"
	mt "github.com/sluice/sluice/internal/model/modeltest"
)

// apiServer is what an API server would hold.
type apiServer struct {
	services map[string]*corev1.Service
	slices   map[string]*discoveryv1.EndpointSlice
	node     *corev1.Node
}

func (c *apiServer) list() *Update {
	u := mt.List(slices.Collect(maps.Values(c.services)), slices.Collect(maps.Values(c.slices))...)
	u.SetNode(c.node)
	return (*Update)(u)
}

func one[T any](t *rapid.T, values ...T) T { return rapid.SampledFrom(values).Draw(t, "choice") }

func randomService(t *rapid.T, n int) *corev1.Service {
	v4, v6 := fmt.Sprint("10.96.0.", n), fmt.Sprint("fd00:96::", n)
	return mt.Service(fmt.Sprint("s", n), one(t, v4+" "+v6, v4, v6, "None"), func(s *corev1.Service) {
		s.UID = one[types.UID](t, "old", "new")
		s.Spec.Type = one(t, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeNodePort, corev1.ServiceTypeClusterIP)
		s.Spec.Ports[0].NodePort = int32(30000 + one(t, n, 0))
		for i := range int32(one(t, 0, 1, 20)) {
			s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{
				Name: fmt.Sprint("p", i), Port: 100 + 7*i, NodePort: int32(31000+20*n) + i,
				Protocol: one(t, corev1.ProtocolUDP, corev1.ProtocolSCTP),
			})
		}
		s.Spec.ExternalIPs = one(t, nil, []string{"192.0.2.50", "2001:db8::50"}, []string{"10.96.0.1"})
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
			{IP: fmt.Sprint("198.51.100.", n)}, {IP: fmt.Sprint("2001:db8:1::", n)},
		}
		s.Spec.LoadBalancerSourceRanges = one(t, nil, []string{"192.0.2.0/24", "2001:db8::/64"})
		s.Spec.ExternalTrafficPolicy = one(t, "", corev1.ServiceExternalTrafficPolicyLocal)
		s.Spec.HealthCheckNodePort = int32(32000 + n)
		s.Spec.InternalTrafficPolicy = one(t, nil, new(corev1.ServiceInternalTrafficPolicyLocal))
		s.Spec.SessionAffinity = one(t, "", corev1.ServiceAffinityClientIP)
	})
}

func randomSlice(t *rapid.T, n int) *discoveryv1.EndpointSlice {
	var endpoints []string
	prefix := one(t, "10.244.1.", "fd00:244:2::")
	for i := range one(t, 3, 2, 5, 0, 1, 140) {
		endpoints = append(endpoints,
			fmt.Sprint(prefix, i+1, one(t, " on=x zone=a", " on=here zone=b", "", " draining on=here", " unready")))
	}
	s := mt.OwnedBy(one[types.UID](t, "", "old", "new"), mt.Slice(fmt.Sprint("s", n), endpoints...))
	s.Name = one(t, s.Name, s.Name+"-2", "wanderer")
	s.Ports = append(s.Ports, discoveryv1.EndpointPort{
		Name: new("p0"), Port: new(int32(53)), Protocol: new(one(t, corev1.ProtocolUDP, corev1.ProtocolSCTP)),
	})
	return s
}

// change makes a random change, and returns the event for it.
func (c *apiServer) change(t *rapid.T) *Update {
	u, n := &Update{}, rapid.IntRange(1, 5).Draw(t, "service")
	name := fmt.Sprint("s", n)
	switch one(t, "service", "slice", "shrink", "slice", "shrink", "delete service", "delete slice", "zone") {
	case "service":
		c.services[name] = randomService(t, n)
		u.SetService(c.services[name])
	case "slice":
		s := randomSlice(t, n)
		c.slices[s.Name] = s
		u.SetEndpointSlice(s)
	case "shrink":
		if s := c.slices[name]; s != nil && len(s.Endpoints) > 0 {
			s.Endpoints = s.Endpoints[:len(s.Endpoints)-1]
			u.SetEndpointSlice(s)
		}
	case "delete service":
		delete(c.services, name)
		u.DeleteService(mt.Namespace, name)
	case "delete slice":
		delete(c.slices, name)
		u.DeleteEndpointSlice(mt.Namespace, name)
	case "zone":
		c.node.Labels[corev1.LabelTopologyZone] = one(t, "a", "b")
		u.SetNode(c.node)
	}
	return u
}

// Events come in any order and any batches, and some are missed until a relist.
// The kernel must end as a fresh start leaves it, and a restart must then find
// every rule spelled as it expects.
func TestAnyOrderOfEventsEndsAsAFreshStart(t *testing.T) {
	for _, backend := range host.Backends {
		config := testConfig
		config.Backend = backend
		freshStart := func(t *rapid.T, c *apiServer) (wrote bool) {
			p, stop := start(t, config)
			defer stop()
			p.Apply(c.list())
			await(t, p, func(s Status) bool { return idle(s) && p.Health().Families[1].LastUpdated.Unix() > 0 })
			return p.Status().Families[0].LastWrite != nil || p.Status().Families[1].LastWrite != nil
		}
		t.Run(string(backend), rapid.MakeCheck(func(t *rapid.T) {
			c := &apiServer{map[string]*corev1.Service{}, map[string]*discoveryv1.EndpointSlice{}, mt.Node()}
			live := playEvents(t, config, c)
			if freshStart(t, c) {
				t.Fatal("a restart rewrote rules")
			}
			if err := Cleanup(context.Background(), backend); err != nil {
				t.Fatal(err)
			}
			freshStart(t, c)
			if diff := cmp.Diff(withoutJumps(saved(t, backend)), withoutJumps(live)); diff != "" {
				t.Fatalf("-fresh start +after the events:\n%s", diff)
			}
		}))
	}
}

// withoutJumps leaves out the kubelet's jumps, whose place depends on history.
func withoutJumps(lines []string) []string {
	return slices.DeleteFunc(lines, func(line string) bool { return strings.HasSuffix(line, "-j KUBE-FIREWALL\n") })
}

// playEvents returns the kernel's rules once the proxy has dealt with the events.
func playEvents(t *rapid.T, config Config, c *apiServer) []string {
	p, stop := start(t, config)
	defer stop()
	p.Apply(c.list())
	missed := false
	for range 60 {
		switch u := c.change(t); one(t, "deliver", "deliver", "deliver", "wait", "miss") {
		case "miss":
			missed = true
		case "wait":
			if missed {
				u, missed = c.list(), false
			}
			p.Apply(u)
			await(t, p, idle)
		default:
			p.Apply(u)
		}
	}
	if missed {
		p.Apply(c.list())
	}
	await(t, p, func(s Status) bool { // Until the garbage has gone too.
		lines := saved(t, config.Backend)
		wanted := 0
		for _, f := range p.families {
			if commit := f.state().commit; commit != nil {
				wanted += len(slices.Collect(commit.Rules.ChainNames()))
			}
		}
		// IPv6 does not own KUBE-FIREWALL.
		return idle(s) && strings.Count(strings.Join(lines, "\n"), " exists") <= wanted+1
	})
	return saved(t, config.Backend)
}
