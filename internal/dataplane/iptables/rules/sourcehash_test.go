package rules

import (
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func pods(n int) (set []netip.AddrPort) {
	for i := range n {
		set = append(set, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, byte(i / 250), byte(i % 250)}), 80))
	}
	return set
}

func TestTheSourceHashIsEvenWithFewRules(t *testing.T) {
	for _, family := range ipfamily.All() {
		var o Options
		o.Family = family
		for _, n := range []int{1, 2, 3, 5, 15, 16, 17, 33, 128, 129, 1000, 5000} {
			draws, shares, left := o.hashDraws(pods(n), nil), map[netip.AddrPort]float64{}, 1.0
			for _, d := range draws {
				shares[d.endpoint] += left * d.part
				left *= 1 - d.part
			}
			if len(draws) > n+22 || left != 0 {
				t.Errorf("%s: %d endpoints have %d rules, which miss %v", family, n, len(draws), left)
			}
			for _, e := range pods(n) {
				if fair := shares[e] * float64(n); math.Abs(fair-1) > 0.05 {
					t.Fatalf("%s: one of %d endpoints has %.3f times its share", family, n, fair)
				}
			}
		}
	}
}

var clusterMatches = regexp.MustCompile(`(! )?--cluster-local-nodemask (\S+) \S+ (\S+) \S+ (\S+)`)

// winners plays the cluster matches of some draws for consecutive clients, as the kernel does.
func winners(draws []draw, clients int) []netip.AddrPort {
	won := make([]netip.AddrPort, clients)
	number := func(text string) uint32 {
		n, _ := strconv.ParseUint(text, 0, 32)
		return uint32(n)
	}
	for _, d := range slices.Backward(draws) { // So the first that a client wins stays.
		missed := make([]bool, clients)
		for _, m := range clusterMatches.FindAllStringSubmatch(d.matches, -1) {
			mask, nodes, seed := number(m[2]), number(m[3]), number(m[4])
			for i := range missed {
				client := netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)})
				passes := mask>>ruleset.HashOf(client, seed, nodes, 0)&1 == 1
				missed[i] = missed[i] || passes == (m[1] != "")
			}
		}
		for i := range won {
			if !missed[i] {
				won[i] = d.endpoint
			}
		}
	}
	return won
}

func TestFewClientsLeaveAnEndpointThatStays(t *testing.T) {
	const clients = 5000
	for _, n := range []int{2, 3, 4, 5, 6, 7, 8, 10, 15, 17, 25, 33, 40, 50, 65, 129} {
		var o Options
		before, order, most := winners(o.hashDraws(pods(n), nil), clients), contenders(pods(n), nil), 0
		for _, gone := range []int{0, 1, n / 2, n - 1} { // The ends are the worst.
			staying := slices.DeleteFunc(pods(n), func(e netip.AddrPort) bool { return e == order[gone].endpoint })
			moved := 0
			for client, e := range winners(o.hashDraws(staying, nil), clients) {
				if e != before[client] && model.Contains(staying, before[client]) {
					moved++
				}
			}
			most = max(most, moved)
		}
		t.Logf("%d endpoints: %d of %d", n, most, clients)
		if most >= clients/20 {
			t.Errorf("%d clients left endpoints that stayed when one of %d went, want under 5%%", most, n)
		}
	}
}

func TestTwoPortsOfOneAddressHaveDrawsOfTheirOwn(t *testing.T) {
	set := []netip.AddrPort{netip.MustParseAddrPort("10.0.0.1:80"), netip.MustParseAddrPort("10.0.0.1:81")}
	both := contenders(set, nil)
	if both[0].seed == both[1].seed {
		t.Errorf("got %+v", both)
	}
}

func TestTheNumberOfClientSetsIsBounded(t *testing.T) {
	set := New(Options{ClientSets: true}, plan.NodePortAddresses{})
	put := func(name string, endpoints int) (created int) {
		service := &model.Service{Name: model.Name{Name: name}, AffinitySeconds: 60}
		set.Set(service.Name, Even(&model.Resolved{Service: service, Ports: []model.Port{{Cluster: pods(endpoints)}}}))
		for _, spec := range set.ChangedSets() {
			created += min(spec.Room, 1)
		}
		return created
	}
	for i, step := range []struct {
		name            string
		endpoints, want int
	}{
		{"first", maxClientSets, maxClientSets}, {"late", 2, 0}, {"first", maxClientSets + 1, maxClientSets + 1},
		{"first", 0, 0}, {"late", 3, 3},
	} {
		if got := put(step.name, step.endpoints); got != step.want {
			t.Errorf("%+v: got %d sets", step, got)
		}
		if first, found := set.FirstWithoutSets(); found != (i > 0) || found && first.Name != "late" {
			t.Errorf("%+v: the first Service without sets is %q", step, first)
		}
	}
}
