package nftables

import (
	"context"
	"maps"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// collectLimit, in rules or objects, keeps a collection short when kube-proxy has left a chain for every endpoint.
const collectLimit = 2000

// collect deletes some of the chains and sets that the plan does not use. They
// may lead to each other, so first all chains are emptied, then the sets go, and
// then the chains.
func (p *plane) collect(ctx context.Context) dataplane.Result {
	start, m := time.Now(), p.mirror
	chains, sets := p.garbage(start)
	searched := time.Since(start)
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
	transactions, err := p.session.Commit(batch)
	switch {
	case err != nil:
		// It steers nothing, so it is no reason to hold up changes.
		klog.FromContext(ctx).Error(err, "Cannot delete unused chains and sets yet")
		m.relist, p.pace.collectNotBefore = true, time.Now().Add(max(5*grace, collectRestFactor*searched))
		for _, name := range chains {
			m.staleChains[name] = true
		}
		p.staged.open = true
		return dataplane.Result{Kind: dataplane.Collect, Failure: &dataplane.Failure{Err: err, Cause: causeOf(err), RetryAt: p.pace.collectNotBefore}}
	case transactions > 0:
		p.pace.collectNotBefore = time.Now().Add(time.Since(start))
		return dataplane.Result{Kind: dataplane.Collect, Transactions: transactions, Written: map[string]int{layout.Table: batch.Changes}, Duration: time.Since(start)}
	}
	if p.pace.collectNotBefore = time.Now().Add(max(grace, collectRestFactor*searched)); len(p.released) == 0 {
		p.pace.collectAt = time.Time{}
	}
	return dataplane.Result{}
}

// garbage returns the chains and sets that have been unused for the time of grace.
func (p *plane) garbage(now time.Time) (chains, sets []string) {
	maps.DeleteFunc(p.released, func(_ string, at time.Time) bool { return now.Sub(at) >= grace })
	used := make(map[string]bool, len(p.released))
	for name := range p.released {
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
