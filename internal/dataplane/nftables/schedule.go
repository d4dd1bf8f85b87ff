package nftables

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
)

const (
	// maxRest bounds the rest after a write, which is as long as the write took.
	// It gathers a storm of changes into batches, and lets other programs commit.
	maxRest = 20 * time.Millisecond
	// compareSlice is how long a comparison may read before changes get their turn.
	compareSlice = 2 * time.Millisecond
	// maxCompareRest bounds how long an edit stays beside a neighbour that always commits.
	maxCompareRest = 50 * time.Second
	// Comparisons and searches for garbage rest for a multiple of the time that they took.
	compareRestFactor = 150
	collectRestFactor = 200
	// grace is how long an unused chain stays for the packets that are in it.
	grace = time.Second
)

// step is something that the plane can do next.
type step uint8

const (
	rest    step = iota
	examine      // look at new changes, and write them if an endpoint leaves
	change       // write the changes, and repair
	compare      // read a slice of the table
	trial        // ask the kernel about Services that it has rejected
	collect      // delete what is no longer used
)

// situation is the state of the queue and the plane at one moment.
type situation struct {
	dataplane.Backlog
	started                  bool // the first write has begun
	unfinished               bool // the kernel lacks something that is not in the queue
	comparing, compareWanted bool
	trialAt                  time.Time // zero without a Service to try
}

// pace is what earlier steps have decided about the next ones.
type pace struct {
	// The earliest times. restUntil holds for every change, changeAt for those
	// that take no endpoint out, and retryAt, after a failure, for any write.
	restUntil, changeAt, retryAt, compareAt time.Time
	// collectAt is zero without garbage.
	collectAt, collectNotBefore time.Time

	compareCost time.Duration // of the comparison under way
	// restedAt is when the rests for all comparisons so far are over.
	restedAt time.Time
}

// compared ends a comparison. One that has found nothing earns a rest, which may
// be put off once, so that an edit soon after a neighbour's commit does not wait.
func (p *pace) compared(now time.Time, found bool) {
	if !found {
		p.compareAt = slices.MaxFunc([]time.Time{p.restedAt, now}, time.Time.Compare)
		p.restedAt = p.compareAt.Add(min(compareRestFactor*p.compareCost, maxCompareRest))
	}
	p.compareCost = 0
}

// next returns the step to take, and from when on. It is pure.
func (p pace) next(s situation, now time.Time) (step, time.Time) {
	if !s.started && s.Empty() {
		return rest, time.Time{}
	}
	// Of the steps that are due, the one offered first goes first.
	best, bestAt := rest, time.Time{}
	offer := func(wanted bool, next step, times ...time.Time) {
		if at := slices.MaxFunc(times, time.Time.Compare); wanted && (best == rest || bestAt.After(now) && at.Before(bestAt)) {
			best, bestAt = next, at
		}
	}
	offer(s.unfinished, change, p.retryAt)
	offer(!s.Empty(), change, p.retryAt, p.restUntil, p.changeAt)
	offer(s.Unseen, examine, p.retryAt, p.restUntil)
	offer(!s.trialAt.IsZero(), trial, s.trialAt)
	if s.started && !s.unfinished {
		offer(s.comparing, compare, p.retryAt)
		offer(s.compareWanted, compare, p.retryAt, p.compareAt)
		offer(!p.collectAt.IsZero(), collect, p.retryAt, p.collectAt, p.collectNotBefore)
	}
	return best, bestAt
}
