package rules

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Under a source hash a client goes through a list of draws, and takes the first
// that it wins. A draw hashes the client's address with a seed that follows from
// the endpoint's address. So every node comes to the same result, and remembers
// nothing about clients.
//
// One draw for each endpoint, with the chances 1/n, 1/(n-1) and so on, would be
// even. But those chances depend on n, and up to 12% of the clients would change
// between endpoints that stay when another leaves. So there are three rounds. The
// first two place most clients, with chances that are the same for any n. An
// endpoint's last draw has the chance that completes its share. That makes up to 22
// rules more than there are endpoints, and moves under 5%.
var roundChances = []float64{1. / 16, 1. / 5, 1}

// draw is a rule that takes a part of the connections that get as far as it.
type draw struct {
	endpoint netip.AddrPort
	part     float64
	matches  string
}

// contender is an endpoint that lacks some of its share.
type contender struct {
	endpoint netip.AddrPort
	seed     uint32
	owed     float64
}

// contenders returns a set in an order that has nothing to do with the age of pods.
// A seed leaves the port out, so that a client gets one pod on all of a Service's ports.
func contenders(set []netip.AddrPort, weights model.Weights) []contender {
	all, twin, total := make([]contender, len(set)), 0, weights.Sum(set)
	for i, e := range set {
		twin++
		if i == 0 || set[i-1].Addr() != e.Addr() {
			twin = 0
		}
		sum := sha256.Sum256(binary.BigEndian.AppendUint32(e.Addr().AsSlice(), uint32(twin)))
		all[i] = contender{e, binary.BigEndian.Uint32(sum[:]), float64(weights.Of(e)) / float64(total)}
	}
	slices.SortStableFunc(all, func(a, b contender) int { return cmp.Compare(a.seed, b.seed) })
	return all
}

// hashDraws returns the draws for a set. The last one is unconditional, and so is a spare one after it.
func (o Options) hashDraws(set []netip.AddrPort, weights model.Weights) []draw {
	const negligible = 1e-9
	var draws []draw
	waiting, left := contenders(set, weights), 1.0
	for round, chance := range roundChances {
		var next []contender
		seeds := seedPool{round, map[uint64]bool{}}
		for i, c := range waiting {
			if len(next) == 0 && i == len(waiting)-1 {
				return o.withSpare(append(draws, draw{c.endpoint, 1, ""}))
			}
			part := min(c.owed/left, chance)
			d := draw{endpoint: c.endpoint}
			if o.Family == ipfamily.IPv6 {
				d.matches, d.part = o.hashMatch(seeds.take(c.seed), commonChance(part))
			} else {
				d.matches, d.part = o.hashMatch(c.seed+uint32(round)*seedsPerDraw, part)
			}
			draws, c.owed, left = append(draws, d), c.owed-part*left, left-part*left
			if c.owed > negligible {
				next = append(next, c)
			}
		}
		// Those who came last in this round are owed most, and come first in the next.
		slices.Reverse(next)
		waiting = next
	}
	return draws
}

// withSpare adds a draw that serves when the last one's endpoint is withdrawn.
func (o Options) withSpare(draws []draw) []draw {
	last := draws[len(draws)-1].endpoint
	for _, d := range slices.Backward(draws) {
		if o.CatchAll && d.endpoint != last {
			return append(draws, draw{d.endpoint, 1, ""})
		}
	}
	return draws
}
