package proxier

import (
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/serving"
)

func sampleCluster() *Update {
	stale := mt.OwnedBy("earlier", mt.Slice("web", "10.244.9.9"))
	stale.Name = "stale"
	return (*Update)(mt.List([]*corev1.Service{
		mt.Service("web", "10.96.0.1"),
		mt.Service("empty", "10.96.0.2 fd00:96::2"),
		mt.Service("far", "10.96.0.3", func(s *corev1.Service) {
			s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
		}),
		mt.Service("edge", "10.96.0.4", func(s *corev1.Service) {
			s.Spec.Type = corev1.ServiceTypeLoadBalancer
			s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
			s.Spec.Ports[0].NodePort, s.Spec.HealthCheckNodePort, s.Spec.LoadBalancerSourceRanges = 30080, 32000,
				[]string{"203.0.113.0/24"}
			s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "198.51.100.1"}}
		}),
	},
		mt.OwnedBy("web", mt.Slice("web", "10.244.1.1 on=here zone=a", "10.244.2.1 on=x zone=a", "10.244.2.2 zone=b",
			"10.244.2.3 unready", "10.244.2.4 draining")), stale,
		mt.Slice("far", "10.244.2.1 on=x"), mt.Slice("edge", "10.244.1.1 on=here", "10.244.2.1 on=x")))
}

func summary(e Explanation) string {
	var parts []string
	for _, f := range e.Frontends {
		parts = append(parts, strings.TrimSpace(fmt.Sprint(f.Service, " ", f.From.Kind, " ", f.Verdict)))
		for _, e := range f.Endpoints {
			parts = append(parts, fmt.Sprintf("%v %.1f%s", e.Address.Addr(), e.Share,
				map[bool]string{true: " masqueraded"}[e.Masquerade]))
		}
		for _, e := range f.LeftOut {
			parts = append(parts, fmt.Sprint(e.Address.Addr(), " ", e.Reason))
		}
	}
	return strings.Join(append(parts, e.Suggestions...), ", ")
}

func TestExplain(t *testing.T) {
	const (
		leftOut = ", 10.244.2.2 other zone, 10.244.2.3 not ready, 10.244.2.4 terminating, " +
			"10.244.9.9 slice of an earlier Service"
		local = "ns/edge outside forwarded, 10.244.1.1 1.0, 10.244.2.1 not local"
	)
	for _, c := range []struct{ target, from, want string }{
		{"ns/web", "", "ns/web pod forwarded, 10.244.1.1 0.5, 10.244.2.1 0.5" + leftOut},
		{"10.96.0.1:80/tcp", "10.244.1.1",
			"ns/web pod forwarded, 10.244.1.1 0.5 masqueraded, 10.244.2.1 0.5" + leftOut},
		{"010.96.0.1", "203.0.113.1",
			"ns/web outside forwarded, 10.244.1.1 0.5 masqueraded, 10.244.2.1 0.5 masqueraded" + leftOut},
		{"ns/empty", "", "ns/empty pod rejected, ns/empty pod rejected"},
		{"[fd00:96::2]:80", "2001:db8::1", "ns/empty node rejected"},
		{"ns/far:80", "", "ns/far pod dropped, 10.244.2.1 not local"},
		{"30080", "", local},
		{"198.51.100.1:80", "", local},
		{"198.51.100.1:80", "192.0.2.99", "ns/edge outside dropped"},
		{"192.0.2.1:30080", "10.244.1.7", "ns/edge pod forwarded, 10.244.1.1 0.5, 10.244.2.1 0.5"},
		{"127.0.0.1:30080", "", "ns/edge node forwarded, 10.244.1.1 0.5 masqueraded, 10.244.2.1 0.5 masqueraded"},
		{"192.0.2.2:30080", "", "not-a-service"},
		{"10.96.0.1:80/udp", "", "not-a-service, 10.96.0.1:80/TCP"},
		{"far.ns.svc.cluster.local.:80", "", "ns/far pod dropped, 10.244.2.1 not local"},
		{"wbe.ns", "", "not-a-service, ns/web"},
		{"32000", "", "not-a-service"},
		{"ns/wbe", "", "not-a-service, ns/web"},
		{"edge", "", "not-a-service, ns/edge"},
		{"KUBE-SVC-NOSUCHCHAIN", "", "not-a-service"},
	} {
		from, _ := netip.ParseAddr(c.from)
		answer, err := ExplainOffline(testConfig, sampleCluster(), Query{Target: c.target, From: from})
		if got := summary(answer); err != nil || got != c.want {
			t.Errorf("%s from %q: %v\ngot  %s\nwant %s", c.target, c.from, err, got, c.want)
		}
	}
	for _, target := range []string{"", "10.96.0.1:99999", "10.96.0.300:80", "a/b/c", "10.96.0.1:80/icmp"} {
		if _, err := ExplainOffline(testConfig, sampleCluster(), Query{Target: target}); err == nil {
			t.Errorf("%q was accepted", target)
		}
	}
}

func TestEveryChainOnAPathCanBeExplained(t *testing.T) {
	answer, err := ExplainOffline(testConfig, sampleCluster(),
		Query{Target: "ns/web", From: netip.MustParseAddr("10.244.1.1")})
	if err != nil {
		t.Fatal(err)
	}
	owned := 0
	for _, rule := range answer.Frontends[0].Rules {
		byChain, err := ExplainOffline(testConfig, sampleCluster(), Query{Target: rule.Chain})
		if err != nil || len(byChain.Frontends[0].Rules) == 0 {
			t.Fatalf("%s: %v, %+v", rule.Chain, err, byChain)
		}
		if byChain.Frontends[0].Service == "ns/web" {
			owned++
		}
	}
	if owned != 2 { // One for each endpoint.
		t.Errorf("%d rules are in the Service's own chains: %+v", owned, answer.Frontends[0].Rules)
	}
}

func TestRenderedRulesLoad(t *testing.T) {
	for program, family := range map[string]ipfamily.Family{
		"iptables-nft": ipfamily.IPv4, "ip6tables-legacy": ipfamily.IPv6,
	} {
		var input strings.Builder
		if err := Render(&input, testConfig, sampleCluster(), family); err != nil {
			t.Fatal(err)
		}
		load := exec.CommandContext(t.Context(), "unshare", "--net", "sh", "-c",
			program+"-restore --noflush && "+program+"-save")
		load.Stdin = strings.NewReader(input.String())
		out, err := load.CombinedOutput()
		if err != nil || !strings.Contains(string(out), "ns/empty has no endpoints") {
			t.Errorf("%s: %v:\n%s", program, err, out)
		}
	}
}

func TestABadConfigIsRefused(t *testing.T) {
	for want, config := range map[string]Config{
		"bit 32":  {Options: serving.Options{MasqueradeBit: 32}},
		`"Guess"`: {Options: serving.Options{DetectLocalMode: "Guess"}},
		`"br0 -j DROP"`: {Options: serving.Options{
			DetectLocalMode: "BridgeInterface", PodBridgeInterface: "br0 -j DROP",
		}},
		`"+"`:        {Options: serving.Options{DetectLocalMode: "InterfaceNamePrefix"}},
		`"10.0.0.1"`: {Options: serving.Options{NodePortAddresses: []string{"10.0.0.1"}}},
		`"ipvs"`:     {Backend: "ipvs"},
	} {
		if _, err := New(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s in it", err, want)
		}
	}
}
