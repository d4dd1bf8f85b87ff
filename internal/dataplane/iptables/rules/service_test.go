package rules_test

import (
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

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

var (
	everywhere = plan.NodePortAddresses{All: true}
	here       = model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here"}
	toWeb      = trace.Packet{Destination: netip.MustParseAddr("10.96.0.1"), Protocol: model.TCP, Port: 80}
)

func follow(t rapid.TB, set *plannedSet, p trace.Packet) trace.Result {
	t.Helper()
	result, err := trace.Follow(set.Chain, rules.Jumps(set.Options()), p)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// plannedSet is a Ruleset with the plan that a reconciler would keep for it.
type plannedSet struct {
	*rules.Ruleset
	plan *plan.Plan
}

func newSet(o rules.Options, nodePorts plan.NodePortAddresses) *plannedSet {
	return &plannedSet{rules.New(o, nodePorts), plan.New(plan.Node{})}
}

func (s *plannedSet) Set(name model.Name, v rules.Version) {
	s.Ruleset.Set(name, v)
	s.plan.Set(name, v.Current)
}

func (s *plannedSet) Flush() []iptrestore.Chain {
	touched := map[plan.Frontend]bool{}
	for _, f := range s.plan.Touched() {
		touched[f] = true
	}
	return s.Ruleset.Flush(s.plan, touched)
}

func ruleset(o rules.Options, services ...*model.Resolved) *plannedSet {
	set := newSet(o, everywhere)
	for _, r := range services {
		set.Set(r.Service.Name, rules.Even(r))
	}
	set.Flush()
	return set
}

// members returns n endpoints, of which every third is local.
func members(n int) (endpoints []string) {
	for i := range n {
		endpoints = append(endpoints,
			fmt.Sprintf("10.244.%d.%d on=%s", i/250, i%250+1, []string{"here", "x", "x"}[i%3]))
	}
	return endpoints
}

func sticky(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }

func TestNamesAreKubeProxys(t *testing.T) {
	service, port := model.Name{Namespace: "default", Name: "kubernetes"}, model.ServicePort{
		Name: "https", Protocol: model.TCP,
	}
	cluster, local := rules.PortChains(service, port)
	if cluster != "KUBE-SVC-NPX46M4PTMTKRN6Y" || local != "KUBE-SVL-NPX46M4PTMTKRN6Y" {
		t.Errorf("got %s and %s", cluster, local)
	}
}

func TestTheSpreadIsEvenAndOnlyAHairpinIsMasqueraded(t *testing.T) {
	for _, n := range []int{1, 2, 15, 128, 129, 5000} {
		r := mt.Entry(mt.Service("web", "10.96.0.1", sticky), mt.Slice("web", members(n)...)).Resolve(here, nil)
		for _, r.Scheduler = range schedulers {
			expectEvenSpread(t, r, rules.Options{CatchAll: true}, 20+n/30)
			expectEvenSpread(t, r, rules.Options{Lacks: rules.Lacks{BPF: true}}, 20+n/30+n)
		}
	}
}

var schedulers = []model.Scheduler{model.Random, model.RoundRobin}

// expectEvenSpread sends packets from the last endpoint.
func expectEvenSpread(t *testing.T, r *model.Resolved, o rules.Options, maxChains int) {
	t.Helper()
	set, p, n := ruleset(o, r), toWeb, len(r.Ports[0].Cluster)
	p.Source = r.Ports[0].Cluster[n-1].Addr()
	result := follow(t, set, p)
	if len(result.Endpoints) != n || result.Untranslated != 0 || len(set.Chains()) > maxChains {
		t.Fatalf("%d endpoints: reached %d, missed %v, in %d chains", n, len(result.Endpoints), result.Untranslated,
			len(set.Chains()))
	}
	for _, e := range result.Endpoints {
		if math.Abs(e.Share*float64(n)-1) > 1e-4 || e.Masquerade != (e.Address.Addr() == p.Source) {
			t.Fatalf("%d endpoints, %v, %+v: %+v", n, r.Scheduler, o.Lacks, e)
		}
	}
}

// The kernel checks every affinity rule against every list at each write, so
// there must never be more of them than kube-proxy has.
func TestAGrowingServiceLeavesNoChainBehindAndHasTwoAffinityRulesAnEndpoint(t *testing.T) {
	set := ruleset(rules.Options{})
	for _, n := range []int{200, 1000, 5000} {
		r := mt.Entry(mt.Service("web", "10.96.0.1", sticky), mt.Slice("web", members(n)...)).Resolve(here, nil)
		before := set.Chains()
		set.Set(r.Service.Name, rules.Even(r))
		set.Flush()
		for chain := range before {
			if _, kept := set.Chain(chain); !kept {
				t.Errorf("at %d endpoints %v is left behind", n, chain)
			}
		}
		if got := strings.Count(fmt.Sprint(set.Chains()), "-m recent"); got != 2*n {
			t.Errorf("%d endpoints have %d affinity rules", n, got)
		}
	}
}

// It plays the kernel's counters for one round on each of many nodes.
func TestNodesStartTheirRoundsAtDifferentEndpoints(t *testing.T) {
	const n = 5
	r := mt.Entry(mt.Service("web", "10.96.0.1"), mt.Slice("web", members(n)...)).Resolve(here, nil)
	r.Scheduler = model.RoundRobin
	name, _ := rules.PortChains(r.Service.Name, r.Ports[0].ServicePort)
	firsts := map[int]bool{}
	for node := range byte(50) {
		var o rules.Options
		o.NodeIP = netip.AddrFrom4([4]byte{192, 0, 2, node})
		texts, _ := ruleset(o, r).Chain(iptrestore.Chain{Table: rules.NAT, Name: name})
		var seen [n]int
		var round []int
		for range n {
			round = append(round, slices.IndexFunc(texts, func(text string) bool {
				every, packet := 1, 0
				// The last rule takes all.
				_, _ = fmt.Sscanf(text, "-p tcp -m statistic --mode nth --every %d --packet %d", &every, &packet)
				seen[n-every]++
				return (seen[n-every]-1)%every == packet
			}))
		}
		for i, got := range round {
			if got != (round[0]+i)%n {
				t.Fatalf("%q gives the round %v", texts, round)
			}
		}
		firsts[round[0]] = true
	}
	if len(firsts) != n {
		t.Errorf("rounds start only at %v", firsts)
	}
}

func TestAWithdrawalOnlyDeletesRulesAndStaysFair(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		o := rules.Options{
			CatchAll: rapid.Bool().Draw(t, "spare"), Lacks: rules.Lacks{BPF: rapid.Bool().Draw(t, "no bpf")},
		}
		o.ClientSets = rapid.Bool().Draw(t, "sets")
		scheduler := rapid.SampledFrom(append(schedulers, model.SourceHash)).Draw(t, "scheduler")
		endpoints := members(rapid.SampledFrom([]int{1, 2, 3, 5, 15, 140}).Draw(t, "endpoints"))
		service := mt.Service("web", "10.96.0.1")
		if rapid.Bool().Draw(t, "sticky") {
			sticky(service)
		}
		entry := mt.Entry(service, mt.Slice("web", endpoints...))
		base := entry.Resolve(here, nil)
		base.Scheduler = scheduler
		set, name := ruleset(o, base), entry.Service.Name
		for first := true; len(endpoints) > 0; first = false {
			i := rapid.IntRange(0, len(endpoints)-1).Draw(t, "leaving")
			endpoints = slices.Delete(endpoints, i, i+1)
			entry.Slices = []*model.Slice{model.NewSlice(mt.Slice("web", endpoints...))}
			next, before := entry.Resolve(here, nil), set.Chains()
			v, outcome := o.Withdraw(set.Get(name), next)
			if outcome != rules.Withdrawn {
				if outcome != rules.MustRewrite || first && o.CatchAll && len(endpoints) > 0 {
					t.Fatalf("got %v with %d endpoints left", outcome, len(endpoints))
				}
				return
			}
			set.Set(name, v)
			set.Flush()
			expectOnlyDeletions(t, before, set.Chains())
			result := follow(t, set, toWeb)
			for _, e := range result.Endpoints {
				if !model.Contains(next.Ports[0].Cluster, e.Address) || e.Share*float64(len(endpoints)) > 2.0001 ||
					result.Untranslated != 0 {
					t.Fatalf("%d endpoints left: %+v, missed %v", len(endpoints), e, result.Untranslated)
				}
			}
		}
	})
}

func expectOnlyDeletions(t *rapid.T, before, after map[iptrestore.Chain][]string) {
	for chain, texts := range after {
		kept := slices.DeleteFunc(slices.Clone(before[chain]), func(rule string) bool {
			return !slices.Contains(texts, rule)
		})
		if !slices.Equal(kept, texts) {
			t.Fatalf("%v went from %q to %q", chain, before[chain], texts)
		}
	}
}

func TestWhoWinsAnAddress(t *testing.T) {
	claimant := func(name, clusterIP string, age int64, endpoints ...string) *model.Resolved {
		r := mt.Entry(mt.Service(name, clusterIP), mt.Slice(name, endpoints...)).Resolve(here, nil)
		r.Service.Created, r.ExternalIPs = -age, []netip.Addr{toWeb.Destination}
		return r
	}
	ranked := []*model.Resolved{
		claimant("owner", "10.96.0.1", 1), claimant("older", "10.96.0.2", 3, "10.0.0.2"),
		claimant("newer", "10.96.0.3", 2, "10.0.0.3"), claimant("empty", "10.96.0.4", 4),
	}
	set := ruleset(rules.Options{}, ranked...)
	for i, want := range []string{"[] REJECT", "[{10.0.0.2:8080 1 true}] ", "[{10.0.0.3:8080 1 true}] ", "[] REJECT"} {
		result := follow(t, set, toWeb)
		losers := set.plan.Losers(plan.Frontend{Addr: toWeb.Destination, Port: 80, Protocol: model.TCP})
		if got := fmt.Sprint(result.Endpoints, " ", result.Verdict); got != want || len(losers) != len(ranked)-i-1 {
			t.Errorf("with %v first: got %s, losers %v", ranked[i].Service.Name, got, losers)
		}
		set.Set(ranked[i].Service.Name, rules.Version{})
		set.Flush()
	}
}

func TestNoNameBecomesRuleText(t *testing.T) {
	hostile := "a\" -j ACCEPT\n-F\r\x00'\\é " + strings.Repeat("x", 300)
	service := mt.Service(hostile, "10.96.0.1", func(s *corev1.Service) {
		s.Namespace, s.Spec.Ports[0].Name = hostile, hostile
	})
	set := ruleset(rules.Options{}, mt.Entry(service).Resolve(here, nil))
	texts, _ := set.Chain(iptrestore.Chain{Table: rules.Filter, Name: rules.Services})
	safe := regexp.MustCompile(`^-d 10.96.0.1/32 -p tcp -m tcp --dport 80 -m comment ` +
		`--comment "[\w/:.-]{1,200} has no endpoints" -j REJECT --reject-with tcp-reset$`)
	if len(texts) != 1 || !safe.MatchString(texts[0]) {
		t.Errorf("got %q", texts)
	}
}

func TestRulesDoWithoutWhatTheKernelLacks(t *testing.T) {
	r := mt.Entry(mt.Service("web", "10.96.0.1", sticky), mt.Slice("web", members(3)...)).Resolve(here, nil)
	for word, lacks := range map[string]rules.Lacks{
		"bpf": {BPF: true}, "recent": {Recent: true}, "statistic": {Statistic: true}, "comment": {Comment: true},
		"random-fully": {RandomFully: true},
	} {
		o := rules.Options{Lacks: lacks}
		set := ruleset(o, r)
		if strings.Contains(fmt.Sprint(set.Chains(), rules.Jumps(o)), word) || follow(t, set, toWeb).Untranslated != 0 {
			t.Errorf("without %s: %q", word, set.Chains())
		}
	}
}
