package compare

import (
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/proxier"
	"github.com/sluice/sluice/pkg/serving"
)

// fixture is a cluster with the Service web, which has one endpoint.
type fixture struct {
	options  serving.Options
	node     *corev1.Node
	web      *corev1.Service
	slice    *discoveryv1.EndpointSlice
	services []*corev1.Service
	slices   []*discoveryv1.EndpointSlice
	own      proxier.Config
}

func newFixture(mode string) *fixture {
	return &fixture{
		options: serving.Options{NodeName: "here", Mode: mode}, node: mt.Node(),
		web: mt.Service("web", "10.96.0.1"), slice: mt.Slice("web", "10.244.1.2"),
		own: proxier.Config{Failover: true},
	}
}

func (f *fixture) balancer(ranges ...string) {
	f.web.Spec.Type, f.web.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, ranges
	f.web.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "203.0.113.1"}}
}

func (f *fixture) nodePort() {
	f.web.Spec.Type, f.web.Spec.Ports[0].NodePort = corev1.ServiceTypeNodePort, 30080
}

func (f *fixture) twoEndpoints() { f.slice = mt.Slice("web", "10.244.1.2", "10.244.1.3") }

func (f *fixture) cluster(t *testing.T) *cluster {
	planner, err := plan.NewPlanner(f.options)
	if err != nil {
		t.Fatal(err)
	}
	c := &cluster{planner: planner, store: model.NewStore()}
	update := mt.List(append(f.services, f.web), append(f.slices, f.slice)...)
	update.SetNode(f.node)
	c.store.Apply(update)
	addresses := []netip.Addr{netip.MustParseAddr("169.254.20.10"), netip.MustParseAddr("192.0.2.1")}
	c.plans = map[ipfamily.Family]*history{ipfamily.IPv4: {Plan: planner.Plan(c.store.Snapshot, ipfamily.IPv4,
		addresses)}}
	return c
}

// rowCases make each row touch web.
var rowCases = map[string]struct {
	mode string
	edit func(*fixture)
}{
	"Source ranges of one IP family": {plan.ModeIPTables, func(f *fixture) { f.balancer("2001:db8::/64") }},
	"A load balancer's address in `externalIPs`": {plan.ModeIPTables, func(f *fixture) {
		f.balancer("192.0.2.0/24")
		f.web.Spec.ExternalIPs = []string{"203.0.113.1"}
	}},
	"`primary` in a family in which the Node has no address": {plan.ModeNFTables, func(f *fixture) {
		f.nodePort()
		f.options.NodePortAddresses, f.node.Status.Addresses = []string{"primary"}, nil
	}},
	"Slice owned by an earlier Service of the same name": {plan.ModeIPTables, func(f *fixture) {
		f.slices = append(f.slices, mt.OwnedBy("earlier", mt.Slice("web", "10.244.1.3")))
		mt.OwnedBy(f.web.UID, f.slice).Name = "current"
	}},
	"Labels that hide an object": {plan.ModeIPTables, func(f *fixture) {
		f.web.Labels = map[string]string{corev1.IsHeadlessService: ""}
	}},
	"`externalIPs`": {plan.ModeIPTables, func(f *fixture) {
		f.options.IgnoreExternalIPs, f.web.Spec.ExternalIPs = true, []string{"203.0.113.2"}
	}},
	"Two Services with one address and port": {plan.ModeIPTables, func(f *fixture) {
		f.services = append(f.services, mt.Service("other", "10.96.0.1"))
	}},
	"Copies of an endpoint that disagree": {plan.ModeIPTables, func(f *fixture) {
		f.slice.Name, f.slices = "first", append(f.slices, mt.Slice("web", "10.244.1.2 unready"))
	}},
	"Choosing an endpoint": {plan.ModeIPTables, func(f *fixture) {
		f.web.Annotations = map[string]string{model.AnnotationScheduler: "round-robin"}
	}},
	"A source outside the ranges of an empty load balancer, in mode nftables": {plan.ModeNFTables, func(f *fixture) {
		f.balancer("192.0.2.0/24")
		f.slice.Endpoints = nil
	}},
	"The node's own connects to an empty load balancer IP or externalIP": {plan.ModeIPTables, func(f *fixture) {
		f.balancer()
		f.slice.Endpoints = nil
	}},
	"ClientIP affinity in mode nftables": {plan.ModeNFTables, func(f *fixture) {
		f.web.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
		f.web.Spec.Ports = append(f.web.Spec.Ports, corev1.ServicePort{Name: "second", Port: 81})
	}},
	"Local traffic policies in mode ipvs": {plan.ModeIPVS, func(f *fixture) {
		f.balancer()
		f.web.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}},
	"Modes": {plan.ModeIPVS, func(f *fixture) { f.web.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }},

	"TCP to a Service without endpoints":      {plan.ModeIPTables, func(f *fixture) { f.slice.Endpoints = nil }},
	"Dead endpoints that the API calls ready": {plan.ModeIPTables, (*fixture).twoEndpoints},
	"Dead endpoints of `default/kubernetes`": {plan.ModeIPTables, func(f *fixture) {
		f.own.ProbeServices = []string{"ns/web"}
	}},
	"NodePorts": {plan.ModeIPTables, (*fixture).nodePort},
	"healthCheckNodePort addresses": {plan.ModeIPTables, func(f *fixture) {
		f.balancer()
		f.web.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
		f.web.Spec.HealthCheckNodePort = 30000
	}},
	"Stale UDP flows": {plan.ModeIPTables, func(f *fixture) { f.web.Spec.Ports[0].Protocol = corev1.ProtocolUDP }},
}

func TestEachRowFindsItsServices(t *testing.T) {
	for impact, list := range rows {
		for _, row := range list {
			c, tested := rowCases[row.area]
			if !tested {
				t.Errorf("the row %q has no case", row.area)
				continue
			}
			f := newFixture(c.mode)
			if found, _ := f.cluster(t).affected(f.own); len(found) > 0 {
				t.Errorf("a plain Service is touched by %+v", found)
			}
			c.edit(f)
			found, _ := f.cluster(t).affected(f.own)
			if !slices.ContainsFunc(found, func(a Affected) bool {
				return a.Area == row.area && a.Impact == impact && slices.Contains(a.Services, "ns/web")
			}) {
				t.Errorf("%q is not among %+v", row.area, found)
			}
		}
	}
}

func TestAnnotationsAndSettingsDecideTheRowsOfSharesAndFailover(t *testing.T) {
	const shares, failover = "Choosing an endpoint", "Dead endpoints that the API calls ready"
	for name, c := range map[string]struct {
		edit func(*fixture)
		want []string
	}{
		"a slow start": {func(f *fixture) {
			f.web.Annotations = map[string]string{model.AnnotationSlowStart: "60s"}
		}, []string{shares, failover}},
		"a weight": {func(f *fixture) {
			f.slice.Annotations = map[string]string{model.AnnotationWeight: "3"}
		}, []string{shares, failover}},
		"no failover for the Service": {func(f *fixture) {
			f.web.Annotations = map[string]string{model.AnnotationFailover: "false"}
		}, nil},
		"none for the node": {func(f *fixture) { f.own.Failover = false }, nil},
	} {
		f := newFixture(plan.ModeIPTables)
		f.twoEndpoints()
		c.edit(f)
		found, _ := f.cluster(t).affected(f.own)
		if !slices.EqualFunc(found, c.want, func(a Affected, area string) bool { return a.Area == area }) {
			t.Errorf("%s: got %+v, want %q", name, found, c.want)
		}
	}
}
