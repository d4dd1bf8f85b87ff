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
	// auditSlice is how long an audit may read before changes get their turn.
	auditSlice = 2 * time.Millisecond
	// Audits and searches for garbage rest for a multiple of the time that they took.
	auditRestFactor   = 50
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
	audit        // read a slice of the table, and repair
	trial        // ask the kernel about Services that it has rejected
	collect      // delete what is no longer used
)

// situation is the state of the queue and the plane at one moment.
type situation struct {
	dataplane.Backlog
	started    bool // the first write has begun
	unfinished bool // the kernel lacks something that is not in the queue
	auditing   bool
	trialAt    time.Time // zero without a Service to try
}

// pace is what earlier steps have decided about the next ones.
type pace struct {
	// The earliest times. restUntil holds for every change, changeAt for those
	// that take no endpoint out, and retryAt, after a failure, for any write.
	restUntil, changeAt, retryAt, auditAt time.Time
	// collectAt is zero without garbage.
	collectAt, collectNotBefore time.Time

	auditWanted bool
	// eventsLost asks for a glance at the chains that all packets pass, ahead of the
	// audit. glancing says that the audit under way is only that.
	eventsLost, glancing bool
	auditCost            time.Duration // of the current or last audit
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
		offer(s.auditing, audit, p.retryAt)
		offer(p.auditWanted, audit, p.retryAt, p.auditAt)
		offer(!p.collectAt.IsZero(), collect, p.retryAt, p.collectAt, p.collectNotBefore)
	}
	return best, bestAt
}
