package rules

import (
	"math"
	"math/rand/v2"
	"strings"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Only the bpf match can hash an IPv6 address, and it is too large to have one in
// every draw. So IPv6 draws have few different seeds and chances, and all Services
// share one chain for each pair that is in use. That chain sets a conntrack label if
// the client wins, and the Service's next rule takes the connection if it has the
// label. The first win is the last draw, so the label never has to be cleared.

const (
	// WonMatch passes a connection whose client has won a draw. It uses the last of the 128 labels.
	WonMatch = `-m connlabel --label "127" `
	// With fewer seeds there are fewer chains, but more endpoints that want the same seed.
	commonSeeds = 128
	// Chances are rounded to this many steps for each doubling, and so by at most 2.2%.
	chanceSteps = 16
)

// seedPool gives each endpoint in one round a seed of its own.
type seedPool struct {
	round int
	taken map[uint64]bool
}

// take returns a common seed for an endpoint's own. If that is taken, it tries among twice as many.
func (p seedPool) take(own uint32) uint32 {
	choices := rand.NewPCG(uint64(own), uint64(p.round))
	for size := uint64(commonSeeds); ; size *= 2 {
		if seed := choices.Uint64() % size; !p.taken[seed] {
			p.taken[seed] = true
			return uint32(int(seed)*len(roundChances)+p.round) * 0x9e3779b1 // Small numbers differ in few bits.
		}
	}
}

func commonChance(part float64) float64 {
	return math.Exp2(math.Round(math.Log2(part)*chanceSteps) / chanceSteps)
}

// addDraw appends the rules of a draw, unless its endpoint was withdrawn. Without
// labels the draw itself is the same, so such a node picks the same endpoints.
func (p picker) addDraw(rules []string, d draw, withdrawn bool) []string {
	if p.Family == ipfamily.IPv6 && !p.Lacks.Labels && d.matches != "" {
		name := drawPrefix + hash(d.matches)[1:]
		p.chains[name] = []string{d.matches + WonMatch + "--set"} // It outlasts a withdrawal, which only deletes rules.
		d.matches = WonMatch
		if !withdrawn {
			rules = append(rules, "-j "+name)
		}
	}
	if withdrawn {
		return rules
	}
	return append(rules, p.take(d.matches, d.endpoint))
}

func isShared(chain string) bool { return strings.HasPrefix(chain, drawPrefix) }
