package layout

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// Under a source hash each endpoint has a few slots that follow from its own address.
// A client draws the same slots on every node, and takes the first that is filled. An
// endpoint that leaves then moves little but its own clients.
//
// One table cannot serve all sizes, and a change of its size would move most clients.
// So there are several of fixed sizes, and a client tries the largest first. As a Service
// grows, that catches ever more of the clients. A table comes into use while it still
// catches under 2%, and in none does a Service's size decide where an endpoint is.

// hashTable is one of those tables.
type hashTable struct {
	size, offset, draws uint32
	// slots is how many slots an endpoint asks for, and tries how often it asks for each.
	slots, tries uint32
}

// lastDenseClass is the largest that also has the even draws, since many clients miss all its tables.
const lastDenseClass = 8

// hashTables returns a class's tables, in the order in which clients try them.
func hashTables(class uint32) []hashTable {
	const smallest, second, growth = 192, 512, 16
	// Here an endpoint does not ask again for a slot that is taken. The replacement
	// would go when the taker leaves, and one of these slots has too many clients for that.
	tables := []hashTable{{size: smallest, offset: sparseStart, draws: min(max(768/class, 12), 80), slots: 3, tries: 1}}
	for size := uint32(second); size/second <= class; size *= growth {
		tables = append(tables, hashTable{size: size, offset: sparseStart + size, draws: 16, slots: 1, tries: 8})
	}
	slices.Reverse(tables)
	return tables
}

func hashDraws(class uint32) (draws []draw) {
	for _, t := range hashTables(class) {
		for i := range t.draws {
			draws = append(draws, draw{t.size, t.offset, t.offset + i})
		}
	}
	if class <= lastDenseClass {
		draws = append(draws, evenDraws(class)...)
	}
	return draws
}

// hashCounts is counts under a source hash, where each unit of weight that goes moves its clients.
// So large weights shrink by a factor that changes little when an endpoint comes or goes. Each
// endpoint rounds at a point of its own, or all of one weight would lose a unit at once.
func (s schedule) hashCounts() (counts []int, size int) {
	const maxUnits, maxUnitsEach, fractions = 8192, 128, 1 << 16
	heaviest, room := 0, max(maxUnits, slotsPerEndpoint*len(s.endpoints))
	for _, e := range s.endpoints {
		heaviest = max(heaviest, s.weights.Of(e))
	}
	scale := min(1, maxUnitsEach/float64(heaviest), float64(room)/float64(s.weights.Sum(s.endpoints)))
	counts = make([]int, len(s.endpoints))
	for i, e := range s.endpoints {
		fraction := float64(ruleset.HashOf(e.Addr(), 1, fractions, 0)) / fractions
		// The conversion forbids a fused multiply-add, which would round otherwise on some CPUs.
		counts[i] = max(1, int(float64(scale*float64(s.weights.Of(e)))+fraction))
		size += counts[i]
	}
	return counts, size
}

// bidder asks for slots. An endpoint has one for each unit of its weight.
type bidder struct {
	endpoint int
	seed     uint32
}

// bidders leaves the port out, so that a client gets one pod on all of a Service's ports.
func (s schedule) bidders() []bidder {
	counts, size := s.counts()
	all, number := make([]bidder, 0, size), uint32(0)
	for i, e := range s.endpoints {
		if i > 0 && s.endpoints[i-1].Addr() != e.Addr() {
			number = 0
		}
		for k := 0; k == 0 || counts != nil && k < counts[i]; k++ {
			all, number = append(all, bidder{i, 1<<31 + number<<8}), number+1
		}
	}
	return all
}

func (s schedule) hashSlots(yield func(uint32, int) bool) {
	class, dense := s.class(), []int{0} // The last draw takes slot 0.
	if class <= lastDenseClass {
		dense = s.order()
	}
	if !fill(dense, yield) {
		return
	}
	bidders, tables := s.bidders(), hashTables(class)
	for i, t := range tables {
		taken, has := make(map[uint32]bool, min(len(bidders), int(t.size))), make([]uint32, len(bidders))
		for round := range t.slots * t.tries {
			for at, b := range bidders {
				if has[at] == t.slots || len(taken) == int(t.size) {
					continue
				}
				seed := b.seed + uint32(len(tables)-i)<<4 + round
				slot := ruleset.HashOf(s.endpoints[b.endpoint].Addr(), seed, t.size, t.offset)
				if taken[slot] {
					continue
				}
				taken[slot], has[at] = true, has[at]+1
				if !yield(slot, b.endpoint) {
					return
				}
			}
		}
	}
}

// hashed returns a client's endpoint under a source hash, and the draw that finds it.
func (s schedule) hashed(client netip.Addr) (netip.AddrPort, int) {
	filled, draws := maps.Collect(s.slots()), s.draws()
	for i, d := range draws {
		if e, ok := filled[ruleset.HashOf(client, d.seed, d.modulus, d.offset)]; ok {
			return s.endpoints[e], i
		}
	}
	return s.endpoints[0], len(draws) - 1
}
