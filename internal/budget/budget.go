// Package budget keeps repeated work to a share of the time, by a rest that
// follows from what the work has cost.
package budget

import (
	"sync"
	"time"
)

// Budget is a share of the time. It is safe for concurrent use, and the costs of
// all its users add up.
type Budget struct {
	// Share is the part of the time that the work may take, above 0 and up to 1.
	Share float64
	// MaxRest, unless 0, bounds the rest that one piece of work earns, even where
	// that exceeds the Share. The rests of several add up to twice that at most.
	MaxRest time.Duration
	// Burst is how much rest may be owed before work has to wait.
	Burst time.Duration

	mu      sync.Mutex
	paidOff time.Time
}

// Rest returns the pause that follows one piece of work, apart from any other.
func (b *Budget) Rest(cost time.Duration) time.Duration {
	rest := time.Duration(float64(cost)/b.Share) - cost
	if b.MaxRest > 0 {
		return min(rest, b.Burst+b.MaxRest)
	}
	return rest
}

// Spend records work that has just ended, and returns when the next may start.
func (b *Budget) Spend(cost time.Duration) time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, rest := time.Now(), b.Rest(cost)
	// Time that went into this work has paid off no earlier rest.
	owed := max(0, b.paidOff.Sub(now)+cost)
	if b.MaxRest > 0 {
		owed = min(owed, b.Burst+2*b.MaxRest-rest)
	}
	b.paidOff = now.Add(owed + rest)
	return b.paidOff.Add(-b.Burst)
}
