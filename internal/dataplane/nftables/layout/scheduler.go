package layout

import (
	"cmp"
	"iter"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// schedule says which slots a list's endpoints fill, and how a chain draws one.
// A draw of an empty slot falls through to the next rule.
//
// Each endpoint fills as many slots as its weight, from slot 0 on. The chain for up
// to 16 draws among 16 slots, then among 15, and so on. It cannot get past the number
// that are filled, and every draw until then is fair. So the spread is exact, and one
// chain serves from 9 to 16 slots: most changes of a Service are data alone.
//
// Round-robin counts through all 16, and skips the empty ones. Least-connection
// changes its weights too often for their sum to choose the chain. So each endpoint has
// one slot, and one draw in a second table comes first. That has what an endpoint is to
// get beyond the least share, and is empty for an even spread.
type schedule struct {
	scheduler model.Scheduler
	endpoints []netip.AddrPort
	weights   model.Weights
	turn      model.Turn
}

const (
	smallestClass = 4
	// maxDraws bounds a run of draws. More than half of a class's slots are
	// filled, so that many misses are rarer than any one value of the generator.
	maxDraws = 32

	// Weights are halved until they fit into this many slots, or slotsPerEndpoint for each.
	maxSlots, slotsPerEndpoint = 4096, 16

	// sparseStart is the first slot of the tables that are tried first.
	sparseStart = 1 << 23
)

// draw chooses one of modulus slots from offset on.
type draw struct{ modulus, offset, seed uint32 }

// counts returns how many slots each endpoint fills, and their sum. It returns nil for one each.
func (s schedule) counts() (counts []int, size int) {
	if s.weights == nil || s.scheduler == model.LeastConnection {
		return nil, len(s.endpoints)
	}
	if s.scheduler == model.SourceHash {
		return s.hashCounts()
	}
	counts = make([]int, len(s.endpoints))
	for divisor := 1; size == 0 || size > max(maxSlots, slotsPerEndpoint*len(counts)); divisor *= 2 {
		size = 0
		for i, e := range s.endpoints {
			counts[i] = max(1, (s.weights.Of(e)+divisor/2)/divisor)
			size += counts[i]
		}
	}
	return counts, size
}

// class is the largest number of slots that the same draws serve.
func (s schedule) class() uint32 {
	_, size := s.counts()
	return 1 << bits.Len(uint(max(smallestClass, size)-1))
}

// surplusSize is the size of least-connection's second table.
func (s schedule) surplusSize() uint32 { return max(32, 2*s.class()) }

// draws returns those of the list's chain. Round-robin has only the last: see inTurn.
func (s schedule) draws() (draws []draw) {
	switch class := s.class(); s.scheduler {
	case model.SourceHash:
		draws = hashDraws(class)
	case model.LeastConnection:
		draws = append([]draw{{modulus: s.surplusSize(), offset: sparseStart}}, evenDraws(class)...)
	case model.Random:
		draws = evenDraws(class)
	}
	// A packet can meet the rules from before a commit and the slots from after it.
	return append(draws, draw{modulus: 1})
}

func evenDraws(class uint32) (draws []draw) {
	counts := class / 2
	if class == smallestClass {
		counts = class
	}
	for i := range min(counts, maxDraws) {
		draws = append(draws, draw{modulus: class - i, seed: 1<<30 + i})
	}
	return draws
}

// inTurn is round-robin's draw. A rule has a count of its own, so the draw stands
// in a chain of its own, which is called turnTries times.
func (s schedule) inTurn() ruleset.Value { return ruleset.InTurn(s.class(), 0) }

// KeepsCount reports whether a change of a round-robin port leaves its rules, and so their counts, as they are.
func KeepsCount(before, after *model.Port) bool {
	class := func(port *model.Port, s scope) uint32 {
		return schedule{scheduler: model.RoundRobin, endpoints: s.of(port), weights: s.weightsOf(port)}.class()
	}
	return class(before, clusterScope) == class(after, clusterScope) &&
		class(before, localScope) == class(after, localScope)
}

// turnTries is how often a packet takes the next count. Two empty slots are never neighbours,
// but a packet on another CPU may take the one between them. The last draw then serves it.
// That is rare, but would be much for one of many endpoints.
func (s schedule) turnTries() int {
	if s.class() <= 64 {
		return 2
	}
	return 3
}

func (s schedule) value(d draw, source ruleset.Value) ruleset.Value {
	switch {
	case d.modulus == 1:
		return ruleset.Constant(d.offset)
	case s.scheduler == model.SourceHash:
		return ruleset.Hash(source, d.seed, d.modulus, d.offset)
	}
	return ruleset.Random(d.modulus, d.offset)
}

// slots yields each filled slot with the index of its endpoint.
func (s schedule) slots() iter.Seq2[uint32, int] {
	return func(yield func(uint32, int) bool) {
		switch s.scheduler {
		case model.SourceHash:
			s.hashSlots(yield)
		case model.RoundRobin:
			s.turnSlots(yield)
		case model.LeastConnection:
			_ = fill(s.order(), yield) && s.surplusSlots(yield)
		default:
			fill(s.order(), yield)
		}
	}
}

// fill gives out the slots from 0 on, and reports whether the caller wants more.
func fill(order []int, yield func(uint32, int) bool) bool {
	for slot, i := range order {
		if !yield(uint32(slot), i) {
			return false
		}
	}
	return true
}

// order has each endpoint's index once for each of its slots.
func (s schedule) order() []int {
	counts, size := s.counts()
	order := make([]int, 0, size)
	if counts == nil {
		for i := range size {
			order = append(order, i)
		}
		return order
	}
	type place struct {
		endpoint int
		at       float64
	}
	places := make([]place, 0, size)
	for i, count := range counts {
		for k := range count {
			at := -float64(count) // The lightest come last, so that a step of their slow start moves few slots.
			if s.scheduler == model.RoundRobin {
				at = (float64(k) + 0.5) / float64(count) // An endpoint's turns are spread over the round.
			}
			places = append(places, place{i, at})
		}
	}
	slices.SortStableFunc(places, func(a, b place) int { return cmp.Compare(a.at, b.at) })
	for _, p := range places {
		order = append(order, p.endpoint)
	}
	return order
}

// turnSlots fills every even slot, and as many odd ones as it takes.
func (s schedule) turnSlots(yield func(uint32, int) bool) {
	order := s.order()
	start, adjacent := s.turn.Start(len(order)), 2*max(0, len(order)-int(s.class())/2)
	for at := range order {
		if !yield(uint32(at+max(0, at-adjacent)), order[(start+at)%len(order)]) {
			return
		}
	}
}

// surplusSlots fills least-connection's second table. Its empty slots lead to the even draws.
func (s schedule) surplusSlots(yield func(uint32, int) bool) bool {
	sum, size := s.weights.Sum(s.endpoints), int(s.surplusSize())
	least, surplus, slot := sum, 0, 0
	for _, e := range s.endpoints {
		least = min(least, s.weights.Of(e))
	}
	for i, e := range s.endpoints {
		surplus += s.weights.Of(e) - least
		for ; slot < (surplus*size+sum/2)/sum; slot++ {
			if !yield(sparseStart+uint32(slot), i) {
				return false
			}
		}
	}
	return true
}
