package layout

import (
	"iter"
	"maps"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// schedule says which slots a list's endpoints fill, and how a chain draws one.
// A draw of an empty slot falls through to the next rule.
//
// The n endpoints fill slots 0 to n-1, in order. The chain for up to 16 draws
// among 16 slots, then among 15, and so on. It cannot get past n, and every draw
// until then is fair. So the spread is exactly even, and one chain serves any n
// from 9 to 16: most changes of a Service are data alone.
//
// A source hash first tries a sparse table, in which each endpoint has a few
// slots that follow from its own address. A client draws the same slots on every
// node, and takes the first that is filled. An endpoint that leaves then moves
// little but its own clients.
type schedule struct {
	scheduler model.Scheduler
	endpoints []netip.AddrPort
}

const (
	smallestClass = 4
	// maxDraws bounds a run of draws. More than half of a class's slots are
	// filled, so that many misses are rarer than any one value of the generator.
	maxDraws = 32

	sparseStart      = 1 << 23
	smallestSparse   = 256
	slotsPerEndpoint = 4
)

// draw chooses one of modulus slots from offset on.
type draw struct{ modulus, offset, seed uint32 }

// class is the largest number of endpoints that the same draws serve.
func (s schedule) class() uint32 {
	return max(smallestClass, uint32(1)<<bits.Len32(uint32(len(s.endpoints)-1)))
}

// sparseSize keeps the table at most half full. Most clients move when it
// changes, so it grows in large steps: above 32 endpoints, 128, 512 and so on.
func (s schedule) sparseSize() uint32 {
	size := uint32(smallestSparse)
	for size < 2*slotsPerEndpoint*s.class() {
		size *= 4
	}
	return size
}

func (s schedule) draws() (draws []draw) {
	add := func(modulus, offset uint32) {
		draws = append(draws, draw{modulus, offset, uint32(len(draws) + 1)})
	}
	if s.scheduler == model.SourceHash {
		for range maxDraws {
			add(s.sparseSize(), sparseStart)
		}
	}
	if class := s.class(); s.scheduler == model.RoundRobin {
		add(uint32(len(s.endpoints)), 0)
	} else {
		counts := class / 2
		if class == smallestClass {
			counts = class
		}
		for i := range min(counts, maxDraws) {
			add(class-i, 0)
		}
	}
	// A packet can meet the rules from before a commit and the slots from after it.
	add(1, 0)
	return draws
}

func (s schedule) value(d draw, source ruleset.Value) ruleset.Value {
	switch {
	case d.modulus == 1:
		return ruleset.Constant(d.offset)
	case s.scheduler == model.RoundRobin:
		return ruleset.InTurn(d.modulus, d.offset)
	case s.scheduler == model.SourceHash:
		return ruleset.Hash(source, d.seed, d.modulus, d.offset)
	}
	return ruleset.Random(d.modulus, d.offset)
}

// slots yields each filled slot with the index of its endpoint.
func (s schedule) slots() iter.Seq2[uint32, int] {
	return func(yield func(uint32, int) bool) {
		for i := range s.endpoints {
			if !yield(uint32(i), i) {
				return
			}
		}
		if s.scheduler != model.SourceHash {
			return
		}
		// A slot that is taken is not drawn again: the replacement would go when its
		// taker leaves, and move more clients. Only an endpoint without any draws on.
		taken, has := make([]bool, s.sparseSize()), make([]bool, len(s.endpoints))
		for round := uint32(0); round < slotsPerEndpoint || slices.Contains(has, false); round++ {
			for i, e := range s.endpoints {
				// The port is left out, so that a client gets one pod on all of a Service's ports.
				slot := ruleset.HashOf(e.Addr(), 1<<31+round, uint32(len(taken)), 0)
				if taken[slot] || round >= slotsPerEndpoint && has[i] {
					continue
				}
				taken[slot], has[i] = true, true
				if !yield(sparseStart+slot, i) {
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
