package reconciler

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
)

// checkPeriod is the time between two looks for other programs' changes.
const checkPeriod = time.Second

// comparisons decides when to compare all rules with the kernel's. That is the
// only way to find a small edit, and takes as long as reading them all.
type comparisons struct {
	// The shares of a core for those that nothing prompts, and for the others.
	routineShare, promptedShare *budget.Budget

	// underWay says that one is, and routine that nothing has prompted it.
	underWay, routine bool
	// prompted says that a packet got past the rules, or that other drift was found.
	prompted bool
	// endedAt is when the last one did, and promptedAt when a prompted one may begin.
	endedAt, promptedAt time.Time
	failing             bool
}

func newComparisons() comparisons {
	return comparisons{
		routineShare: &budget.Budget{Share: 0.005},
		// With the burst, an edit soon after a neighbour's harmless commit does not wait.
		promptedShare: &budget.Budget{Share: 0.009, Burst: 25 * time.Second, MaxRest: 25 * time.Second},
		endedAt:       time.Now(),
	}
}

// mayCompare reports whether to begin a comparison, or to carry one on.
func (r *Reconciler) mayCompare(found dataplane.Findings) bool {
	c := &r.comparisons
	switch {
	case r.committed == nil || r.staged.pending: // What is not yet written would count as a difference.
		return false
	case c.underWay:
		return true
	}
	c.routine = !c.prompted && !found.Likely || time.Now().Before(c.promptedAt)
	if !c.routine {
		return true
	}
	return found.Possible && time.Since(c.endedAt) >= max(r.SyncPeriod, c.routineShare.Rest(found.Cost))
}

// check looks for a flush, and begins a comparison if one is due.
func (r *Reconciler) check(ctx context.Context) {
	found := r.ask(ctx, false)
	r.Observer.Checked()
	if r.mayCompare(found) {
		r.ask(ctx, true)
	}
}

// ask has the plane check or compare, and the next write repair what it has found.
func (r *Reconciler) ask(ctx context.Context, compare bool) dataplane.Findings {
	c := &r.comparisons
	if compare && !c.underWay {
		c.underWay, c.prompted = true, false
	}
	found, err := r.Plane.Check(ctx, compare)
	if err != nil && !c.failing && ctx.Err() == nil {
		klog.FromContext(ctx).Error(err, "Cannot compare the rules with the kernel's")
	}
	c.failing = err != nil
	compared := c.underWay && !found.Comparing
	if compared {
		c.underWay, c.endedAt = false, time.Now()
		c.promptedAt = latest(c.promptedAt, c.endedAt.Add(checkPeriod))
		if !c.routine && len(found.Drift) == 0 { // One that was needed earns no rest.
			c.promptedAt = latest(c.promptedAt, c.promptedShare.Spend(found.Cost))
		}
	}
	// Before the first write the rules are still somebody else's.
	if len(found.Drift) > 0 && (r.committed != nil || r.staged.pending) {
		r.staged.pending, r.staged.repairing = true, true
		c.prompted = c.prompted || !compared // Whoever changed one table may have changed another.
		r.Observer.Drifted(found.Drift)
	}
	return found
}
