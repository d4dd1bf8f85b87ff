package explain_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/dataplane/iptables"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// nodeWith returns the node "here", in a cluster whose pods are in 10.0.0.0/16.
func nodeWith(services []*corev1.Service, endpointSlices ...*discoveryv1.EndpointSlice) explain.Node {
	store := model.NewStore()
	store.Apply(modeltest.List(services, endpointSlices...))
	p := plan.New(plan.Node{
		Policy: plan.Policy{
			Family: ipfamily.IPv4, Pods: plan.Detector{Prefix: netip.MustParsePrefix("10.0.0.0/16")},
		},
		Viewpoint: model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here"},
		NodePorts: plan.NodePortAddresses{All: true}, Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")},
	})
	for name := range store.Names() {
		p.Set(name, store.Entry(name).Resolve(p.Node.Viewpoint, nil))
	}
	return explain.Node{
		Objects: store.Snapshot, Families: []explain.Family{{Plan: p, Rules: iptables.New(iptrestore.NFT).Preview(p)}},
	}
}

func web(edits ...func(*corev1.Service)) []*corev1.Service {
	return []*corev1.Service{modeltest.Service("web", "10.96.0.1", edits...)}
}

func ask(t *testing.T, n explain.Node, target string) report.Explanation {
	t.Helper()
	answer, err := n.Explain(t.Context(), report.Query{Target: target})
	if err != nil {
		t.Fatal(err)
	}
	return answer
}

func TestTheAssumedClientIsWhatItIsCalled(t *testing.T) {
	for _, c := range []struct {
		ranges, address string
		kind            report.ClientKind
		verdict         report.Verdict
	}{
		{"10.0.0.0/8", "10.1.0.0", report.FromOutside, report.Dropped},
		{"10.0.1.0/24 203.0.113.0/24", "203.0.113.0", report.FromOutside, report.Dropped},
		{"10.0.1.0/24", "10.0.1.0", report.FromPod, report.Forwarded},
		{"192.0.2.1/32", "192.0.2.1", report.FromNode, report.Forwarded},
	} {
		n := nodeWith(web(func(s *corev1.Service) {
			s.Spec.Type = corev1.ServiceTypeLoadBalancer
			s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
			s.Spec.LoadBalancerSourceRanges = strings.Fields(c.ranges)
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "198.51.100.1"}}
		}), modeltest.Slice("web", "10.0.2.2 on=there"))
		got := ask(t, n, "198.51.100.1:80").Frontends[0]
		want := (report.Client{Address: netip.MustParseAddr(c.address), Kind: c.kind, Assumed: true})
		if got.From != want || got.Verdict != c.verdict {
			t.Errorf("%s: %s from %+v, want %s from %+v", c.ranges, got.Verdict, got.From, c.verdict, want)
		}
	}
}

func TestASliceWithoutThePortIsNamed(t *testing.T) {
	slice := modeltest.Slice("web", "10.0.2.2")
	if got := ask(t, nodeWith(web(), slice), "ns/web").Frontends[0]; len(got.Notes) > 0 {
		t.Errorf("a matching slice has the notes %q", got.Notes)
	}
	slice.Ports[0].Name = new("http")
	want := []string{`the endpoints of slice web are left out: it has no port ""/TCP (it has "http"/TCP)`}
	got := ask(t, nodeWith(web(), slice), "ns/web").Frontends[0]
	if got.Verdict != report.Rejected || !slices.Equal(got.Notes, want) {
		t.Errorf("%s with the notes %q, want rejected with %q", got.Verdict, got.Notes, want)
	}
}

func TestAnEndpointHintedForAnotherNodeIsLeftOut(t *testing.T) {
	n := nodeWith(web(), modeltest.Slice("web", "10.0.1.2 node=here", "10.0.2.2 node=there"))
	want := []report.LeftOut{{Address: netip.MustParseAddrPort("10.0.2.2:8080"), Reason: report.OtherNode}}
	if got := ask(t, n, "ns/web").Frontends[0].LeftOut; !slices.Equal(got, want) {
		t.Errorf("left out %v, want %v", got, want)
	}
}

func TestSuggestions(t *testing.T) {
	services := append(web(func(s *corev1.Service) {
		s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Name: "http", Port: 81})
	}), modeltest.Service("web2", "None"))
	n := nodeWith(services, modeltest.Slice("web", "10.0.1.2"))
	path := ask(t, n, "ns/web:80").Frontends[0].Rules
	chain := path[slices.IndexFunc(path,
		func(r report.Rule) bool { return strings.HasPrefix(r.Chain, "KUBE-SVC-") })].Chain
	for target, want := range map[string]string{
		"ns/web:htp":                   "ns/web:80 ns/web:http",
		"ns/web3":                      "ns/web",
		"ns/web2":                      "",
		chain[:12] + "0" + chain[13:]:  chain,
		chain[:12] + chain[13:]:        chain,
		chain[:9] + "0000000000000000": "",
		"KUBE-SERVICEs":                "KUBE-SERVICES",
		"KUBE-SERVICES":                "",
	} {
		if got := ask(t, n, target).Suggestions; strings.Join(got, " ") != want {
			t.Errorf("%s: suggested %q, want %q", target, got, want)
		}
	}
}
