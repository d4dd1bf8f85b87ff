package reconciler

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
)

// WeightQueue has the Services that need nothing but new weights. Those get writes of
// their own, with a budget of their own. So a change waits for one of them at most.
type WeightQueue interface {
	// Pending reports whether there are any. Queue.Changed receives when that becomes true.
	Pending() bool
	// Take returns as many as are to go into one write.
	Take() []Service
}

// weightBudget allows short bursts, in which weights follow at once.
func weightBudget(features dataplane.Features) *budget.Budget {
	if features.CheapChanges {
		return &budget.Budget{Share: 0.03, Burst: 5 * time.Second}
	}
	return &budget.Budget{Share: 0.1, Burst: 2 * time.Second}
}

// stageWeights takes the next weights into the plan. A Service that is held back gets its own with its trial.
func (r *Reconciler) stageWeights(ctx context.Context) {
	for _, s := range r.Weights.Take() {
		if r.quarantined[s.Name] == nil && r.plan.Service(s.Name) != nil && s.Resolved != nil {
			r.stage(s.Name, r.admit(ctx, s))
		}
	}
}

// reweighed follows a write of weights, and returns the time until the next.
func (p *pacer) reweighed(result Result) time.Duration {
	took := time.Since(result.Began)
	p.weightsAt, p.weightsTook = p.weights.Spend(took), took
	// Whatever the budget allows, a change that has waited goes first.
	p.weightsWentLast = true
	return took + max(0, time.Until(p.weightsAt))
}
