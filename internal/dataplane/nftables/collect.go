package nftables

import (
	"context"
	"maps"
	"time"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

const (
	// collectLimit, in rules or objects, keeps a collection short when kube-proxy
	// has left a chain for every endpoint.
	collectLimit = 2000
	// grace is how long an unused chain stays for the packets that are in it.
	grace = time.Second
)

// searches is the share of a core for looking through the plan for what it uses.
var searches = &budget.Budget{Share: 0.005}

// garbage says when the table may have chains and sets that can go.
type garbage struct {
	// released says when a frontend last stopped using a chain or a set.
	released map[string]time.Time
	possible bool
	at       time.Time
}

// add follows a write. unknown says that the table may have any strays.
func (g *garbage) add(released []string, unknown bool) {
	now := time.Now()
	for _, name := range released {
		g.released[name] = now
	}
	if !g.possible && (unknown || len(released) > 0) {
		g.possible, g.at = true, now.Add(max(grace, time.Until(g.at)))
	}
}

func (p *plane) GarbageAt() (time.Time, bool) { return p.garbage.at, p.garbage.possible }

// Collect deletes some of the chains and sets that the plan does not use. They
// may lead to each other, so first all chains are emptied, then the sets go, and
// then the chains.
func (p *plane) Collect(context.Context) error {
	start, m, g := time.Now(), p.mirror, &p.garbage
	defer p.charge(start)
	chains, sets := p.unused(start)
	if len(chains)+len(sets) == 0 {
		g.possible, g.at = len(g.released) > 0, time.Now().Add(max(grace, searches.Rest(time.Since(start))))
		return nil
	}
	batch, count := kernel.NewBatch(p.table), 0
	for _, name := range chains {
		if chain := m.chains[name]; chain.digest.Rules != 0 && count < collectLimit {
			batch.SetRules(name, nil)
			m.chains[name], count = mirroredChain{chain.ListedChain, ruleset.Digest{}}, count+max(1, chain.digest.Rules)
		}
	}
	switch {
	case count > 0:
	case len(sets) > 0:
		for _, name := range sets[:min(len(sets), collectLimit)] {
			batch.DeleteSet(name)
			delete(m.sets, name)
		}
	default:
		for _, name := range chains[:min(len(chains), collectLimit)] {
			batch.DeleteChain(name)
			delete(m.chains, name)
		}
	}
	err := p.commit(batch)
	g.at = time.Now().Add(time.Since(start)) // Each turn searches the whole plan.
	if err != nil {
		m.relist = true
		for _, name := range chains {
			m.staleChains[name] = true
		}
	}
	return err
}

// unused returns the chains and sets that have been unused for the time of grace.
func (p *plane) unused(now time.Time) (chains, sets []string) {
	maps.DeleteFunc(p.garbage.released, func(_ string, at time.Time) bool { return now.Sub(at) >= grace })
	used := make(map[string]bool, len(p.garbage.released))
	for name := range p.garbage.released {
		used[name] = true
	}
	for _, part := range p.layout.Parts(p.written) {
		for _, name := range namesOf(part) {
			used[name] = true
		}
	}
	for name := range p.mirror.chains {
		if !used[name] {
			chains = append(chains, name)
		}
	}
	for name := range p.mirror.sets {
		if !used[name] {
			sets = append(sets, name)
		}
	}
	return chains, sets
}
