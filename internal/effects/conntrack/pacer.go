package conntrack

import (
	"time"

	"github.com/sluice/sluice/internal/budget"
)

const (
	// maxRest bounds the wait for a pass, even where that exceeds the share of a core.
	maxRest      = 20 * time.Second
	firstBackoff = 500 * time.Millisecond
)

// pacer spaces passes by what they cost.
type pacer struct {
	share *budget.Budget
	retry budget.Backoff
	next  time.Time // the earliest start of a pass

	// Urgent passes have a share of their own.
	urgentShare *budget.Budget
	nextUrgent  time.Time
}

func newPacer() *pacer {
	return &pacer{
		// With the burst, the passes for a few isolated changes start at once.
		share: &budget.Budget{Share: 0.02, Burst: 15 * time.Second, MaxRest: maxRest},
		retry: budget.Backoff{First: firstBackoff, Last: maxRest},

		urgentShare: &budget.Budget{Share: 0.03, Burst: 15 * time.Second},
	}
}

func (p *pacer) charge(cost time.Duration, failed bool) {
	rest := min(time.Until(p.share.Spend(cost)), maxRest)
	if failed {
		p.retry.Fail()
	} else {
		p.retry.Reset()
	}
	p.next = time.Now().Add(max(rest, p.retry.Step))
}
