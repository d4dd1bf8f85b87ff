package rules_test

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// frontendService is a Service with one frontend, which has an endpoint or not.
func frontendService(f plan.Frontend, served bool) *model.Resolved {
	service := mt.Service("s"+fmt.Sprintf("%x", f.String()), f.Addr.String())
	r := mt.Entry(service).Resolve(model.Viewpoint{Family: ipfamily.Of(f.Addr)}, nil)
	r.Ports[0].ServicePort = model.ServicePort{Protocol: f.Protocol, Port: f.Port}
	if served {
		r.Ports[0].Cluster = []netip.AddrPort{netip.AddrPortFrom(f.Addr.Next(), f.Port)}
	}
	return r
}

// frontends differ in few digits, so that trees get deep and reshape often.
func frontends(ipv6 bool) *rapid.Generator[plan.Frontend] {
	return rapid.Custom(func(t *rapid.T) plan.Frontend {
		addr := []byte{10, 96, 0, 2}
		if ipv6 {
			addr = netip.MustParseAddr("fd00::2").AsSlice()
		}
		for range rapid.IntRange(0, 2).Draw(t, "edits") {
			addr[rapid.IntRange(1, len(addr)-1).Draw(t, "at")] = rapid.SampledFrom([]byte{1, 2, 16, 17, 240}).
				Draw(t, "byte")
		}
		ip, _ := netip.AddrFromSlice(addr)
		return plan.Frontend{
			Addr: ip, Port: uint16(rapid.IntRange(1, 65535).Draw(t, "port")),
			Protocol: rapid.SampledFrom([]model.Protocol{model.TCP, model.UDP, model.SCTP}).Draw(t, "protocol"),
		}
	})
}

func TestTheTreeDependsOnlyOnItsFrontendsAndFindsEach(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		o := rules.Options{Policy: plan.Policy{Family: rapid.SampledFrom(ipfamily.All()).Draw(t, "family")}}
		o.Lacks.Multiport = rapid.Bool().Draw(t, "no multiport")
		all := rapid.SliceOfNDistinct(frontends(o.Family == ipfamily.IPv6), 40, 150, rapid.ID).Draw(t, "frontends")
		set := newSet(o, everywhere)
		kernel := map[iptrestore.Chain][]string{}
		state := map[plan.Frontend]*model.Resolved{}
		for range 3 * len(all) {
			f := rapid.SampledFrom(all).Draw(t, "frontend")
			action := rapid.IntRange(0, 3).Draw(t, "action")
			r := frontendService(f, action > 0)
			state[f] = r
			if action == 3 {
				delete(state, f)
			}
			set.Set(r.Service.Name, rules.Even(state[f]))
			if rapid.IntRange(0, 20).Draw(t, "flush") < 10 {
				mirror(set, kernel)
			}
		}
		mirror(set, kernel)

		fresh := newSet(o, everywhere)
		for _, r := range state {
			fresh.Set(r.Service.Name, rules.Even(r))
		}
		fresh.Flush()
		if diff := cmp.Diff(fresh.Chains(), kernel); diff != "" {
			t.Fatalf("-fresh +incremental:\n%s", diff)
		}
		for _, f := range all {
			want := "[] "
			if r := state[f]; r != nil && len(r.Ports[0].Cluster) > 0 {
				want = fmt.Sprintf("[{%v 1 false}] ", r.Ports[0].Cluster[0])
			} else if r != nil {
				want += "REJECT"
			}
			result := follow(t, set, trace.Packet{Destination: f.Addr, Protocol: f.Protocol, Port: f.Port})
			if got := fmt.Sprint(result.Endpoints, " ", result.Verdict); got != want {
				t.Fatalf("%v: got %q, want %q", f, got, want)
			}
		}
	})
}

// mirror applies only the changes that Flush reports.
func mirror(set *plannedSet, kernel map[iptrestore.Chain][]string) {
	changed := set.Flush()
	for _, chain := range changed {
		if texts, ok := set.Chain(chain); ok {
			kernel[chain] = texts
		} else {
			delete(kernel, chain)
		}
	}
}

// scattered returns the address that an allocator might give the nth Service.
func scattered(n int) netip.Addr {
	n = n * 40503 % 65536
	return netip.AddrFrom4([4]byte{10, 96, byte(n >> 8), byte(n)})
}

func populate(services int) *plannedSet {
	set := newSet(rules.Options{}, everywhere)
	for n := 1; n <= services; n++ {
		r := frontendService(plan.Frontend{Addr: scattered(n), Port: 80, Protocol: model.TCP}, true)
		set.Set(r.Service.Name, rules.Even(r))
	}
	set.Flush()
	return set
}

func TestOneServiceTouchesOnlyItsPath(t *testing.T) {
	const services = 10000
	set := populate(services)
	for n := services + 1; n < services+200; n++ {
		r := frontendService(plan.Frontend{Addr: scattered(n), Port: 80, Protocol: model.TCP}, true)
		set.Set(r.Service.Name, rules.Even(r))
		if changed := set.Flush(); len(changed) > 3 {
			t.Fatalf("a new Service changed %v", changed)
		}
		passed := 0
		packet := trace.Packet{Destination: r.ClusterIP, Protocol: model.TCP, Port: 80}
		for _, step := range follow(t, set, packet).Path {
			passed += step.Index
		}
		if passed > 100 {
			t.Fatalf("a packet to %v meets %d rules", r.ClusterIP, passed)
		}
	}
}

// The addresses fork at every digit, and the Service at the bottom has every
// kind of chain. Follow fails on a path that is too long for nft.
func TestTheDeepestPathFitsNFT(t *testing.T) {
	o := rules.Options{Policy: plan.Policy{Family: ipfamily.IPv6}}
	set := newSet(o, everywhere)
	deepest := netip.MustParseAddr("2001:db8::1")
	for digit := 8; digit < 31; digit++ {
		addr := deepest.As16()
		addr[digit/2] |= 0x10 >> (digit % 2 * 4)
		r := frontendService(plan.Frontend{Addr: netip.AddrFrom16(addr), Port: 80, Protocol: model.TCP}, true)
		set.Set(r.Service.Name, rules.Even(r))
	}
	var endpoints []string
	for n := 1; n <= 200; n++ {
		endpoints = append(endpoints, fmt.Sprintf("fd00:244::%x", n))
	}
	r := mt.Entry(mt.Service("lb", "fd00::1", func(s *corev1.Service) {
		s.Spec.Type, s.Spec.LoadBalancerSourceRanges = corev1.ServiceTypeLoadBalancer, []string{"fd00::/8"}
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: deepest.String()}}
	}), mt.Slice("lb", endpoints...)).Resolve(model.Viewpoint{Family: ipfamily.IPv6}, nil)
	set.Set(r.Service.Name, rules.Even(r))
	set.Flush()
	result := follow(t, set,
		trace.Packet{Source: netip.MustParseAddr("fd00:244::1"), Destination: deepest, Protocol: model.TCP, Port: 80})
	if len(result.Endpoints) != len(endpoints) {
		t.Errorf("reached %d endpoints", len(result.Endpoints))
	}
}

// BenchmarkChange shows that the work per change does not grow with the cluster.
func BenchmarkChange(b *testing.B) {
	for _, services := range []int{1000, 10000, 30000} {
		b.Run(fmt.Sprint(services), func(b *testing.B) {
			set, f := populate(services), plan.Frontend{Addr: scattered(1), Port: 80, Protocol: model.TCP}
			versions := []*model.Resolved{frontendService(f, true), frontendService(f, true)}
			versions[1].Ports[0].Cluster = []netip.AddrPort{netip.MustParseAddrPort("10.0.0.1:1")}
			for i := 0; b.Loop(); i++ {
				set.Set(versions[0].Service.Name, rules.Even(versions[i%2]))
				set.Flush()
			}
		})
	}
}
