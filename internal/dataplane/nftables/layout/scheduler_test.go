package layout

import (
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// somePods returns n endpoints that follow from the seed, sorted.
func somePods(n, seed int) (endpoints []netip.AddrPort) {
	random := rand.New(rand.NewPCG(uint64(seed), 2))
	for i := range n {
		addr := netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), byte(random.Uint32())})
		endpoints = append(endpoints, netip.AddrPortFrom(addr, 80))
	}
	return endpoints
}

// exactShares returns each endpoint's part of the connections, if the draws are fair.
func exactShares(s schedule) []float64 {
	shares, left, filled := make([]float64, len(s.endpoints)), 1.0, maps.Collect(s.slots())
	for _, d := range s.draws() {
		each := left / float64(d.modulus)
		for slot, i := range filled {
			if slot >= d.offset && slot < d.offset+d.modulus {
				shares[i], left = shares[i]+each, left-each
			}
		}
	}
	return shares
}

func weighted(scheduler model.Scheduler, weights ...int) schedule {
	s := schedule{scheduler: scheduler, endpoints: somePods(len(weights), 1), weights: model.Weights{}}
	for i, e := range s.endpoints {
		s.weights[e] = weights[i]
	}
	return s
}

func TestSlotsFollowTheWeights(t *testing.T) {
	for scheduler, tolerance := range map[model.Scheduler]float64{
		model.Random: 1e-3, model.LeastConnection: 1. / 32, model.SourceHash: 0.04,
	} {
		for _, weights := range [][]int{{10, 30}, {1000, 1}, {10, 10, 1}, {10000, 7000, 300}, {300, 1, 1, 1, 1, 90}} {
			s := weighted(scheduler, weights...)
			for i, share := range exactShares(s) {
				if want := float64(weights[i]) / float64(s.weights.Sum(s.endpoints)); math.Abs(share-want) > tolerance {
					t.Errorf("%v with %v: endpoint %d has %.4f, want %.4f", scheduler, weights, i, share, want)
				}
			}
		}
	}
}

func TestLeastConnectionChangesOnlyData(t *testing.T) {
	uneven := weighted(model.LeastConnection, 300, 1, 1)
	even := schedule{scheduler: model.LeastConnection, endpoints: uneven.endpoints}
	if !slices.Equal(uneven.draws(), even.draws()) || len(maps.Collect(even.slots())) != 3 {
		t.Errorf("got %v and %v, with the slots %v", uneven.draws(), even.draws(), maps.Collect(even.slots()))
	}
}

func TestRoundRobinNeverSkipsTwice(t *testing.T) {
	for n := 2; n < 70; n++ {
		s := schedule{scheduler: model.RoundRobin, endpoints: somePods(n, 1), turn: model.Turn(n)}
		filled := maps.Collect(s.slots())
		for slot := uint32(0); slot < s.class(); slot += 2 {
			if _, ok := filled[slot]; !ok {
				t.Errorf("%d endpoints leave slot %d empty", n, slot)
			}
		}
		if got := slices.Compact(slices.Sorted(maps.Values(filled))); len(got) != n || len(filled) != n ||
			slices.Max(slices.Collect(maps.Keys(filled))) >= s.class() {
			t.Errorf("%d endpoints have the slots %v", n, filled)
		}
	}
}

const clients = 2000

func landings(s schedule) (landed []netip.AddrPort) {
	filled, draws := maps.Collect(s.slots()), s.draws()
	for i := range clients {
		client := netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)})
		for _, d := range draws {
			if e, ok := filled[ruleset.HashOf(client, d.seed, d.modulus, d.offset)]; ok {
				landed = append(landed, s.endpoints[e])
				break
			}
		}
	}
	return landed
}

// Each size at which the tables or the draws change is among these.
var hashSizes = []int{2, 3, 4, 5, 6, 9, 10, 17, 33, 65, 129, 257, 513, 1025, 2049}

func TestFewClientsLeaveAnEndpointThatStays(t *testing.T) {
	for _, n := range hashSizes {
		most := 0
		for seed := range max(1, 60/n) {
			s := schedule{scheduler: model.SourceHash, endpoints: somePods(n, seed)}
			before := landings(s)
			for _, gone := range []int{0, n - 1} {
				fewer, moved := s, 0
				fewer.endpoints = slices.Delete(slices.Clone(s.endpoints), gone, gone+1)
				for i, e := range landings(fewer) {
					if e != before[i] && before[i] != s.endpoints[gone] {
						moved++
					}
				}
				most = max(most, moved)
			}
		}
		t.Logf("%d endpoints: %d of %d", n, most, clients)
		if most >= clients/20 {
			t.Errorf("%d clients left endpoints that stayed when one of %d went, want under 5%%", most, n)
		}
	}
}

func TestTheSourceHashIsEvenWithFewSlots(t *testing.T) {
	for _, n := range hashSizes {
		var squares float64
		services, slots := max(1, 300/n), 0
		for seed := range services {
			s := schedule{scheduler: model.SourceHash, endpoints: somePods(n, seed)}
			slots = max(slots, len(maps.Collect(s.slots())))
			for _, share := range exactShares(s) {
				squares += math.Pow(share*float64(n)-1, 2)
			}
		}
		deviation := math.Sqrt(squares / float64(n*services))
		t.Logf("%d endpoints: deviation %.3f, %.2f slots each", n, deviation, float64(slots)/float64(n))
		if deviation > 0.16 || slots > 5*n+1 {
			t.Errorf("%d endpoints have %d slots, and their shares deviate by %.2f", n, slots, deviation)
		}
	}
}

// These are the sizes at which the sum of the weights passes some limit.
func TestFewClientsLeaveAnEndpointThatStaysUnderLargeWeights(t *testing.T) {
	for _, c := range []struct{ n, weight int }{
		{2, 10000}, {5, 1000}, {41, 100}, {65, 1000}, {70, 1000}, {83, 100}, {205, 20}, {513, 30},
	} {
		s := weighted(model.SourceHash, slices.Repeat([]int{c.weight}, c.n)...)
		before, fewer, moved := landings(s), s, 0
		fewer.endpoints = s.endpoints[1:]
		for i, e := range landings(fewer) {
			if e != before[i] && before[i] != s.endpoints[0] {
				moved++
			}
		}
		if moved >= clients/20 {
			t.Errorf("%+v: %d of %d clients left endpoints that stayed, want under 5%%", c, moved, clients)
		}
	}
}
