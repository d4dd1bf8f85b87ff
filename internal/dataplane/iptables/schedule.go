package iptables

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
)

const (
	// A withdrawal, and a rewrite that an endpoint's removal forces out of
	// turn, each rest for a multiple of their CPU time before the next.
	withdrawRestFactor = 12
	urgentRestFactor   = 20
	// rebalanceDelay lets the removals of one scale-down arrive before the
	// rewrite that evens the spread, behind which they would have to wait.
	rebalanceDelay = 250 * time.Millisecond
	// collectDelay is how long changes may keep unused chains waiting on legacy.
	collectDelay = time.Minute
	// Changes may keep a trial waiting for a multiple of the last one's time.
	trialDelayFactor = 3
)

// step is something that the plane can do next.
type step uint8

const (
	rest    step = iota
	examine      // look at new changes, and withdraw the endpoints that leave
	rewrite
	trial // ask the kernel about some Services' rules, out of the traffic's way
	collect
)

// situation is the state of the queue, the writer and the search at one moment.
type situation struct {
	dataplane.Backlog
	started    bool // the first write has begun
	unfinished bool // the kernel lacks rules that are already rendered
	garbage    bool

	notBefore time.Time // the end of the writer's rest or backoff
	failing   bool      // it is a backoff

	searching    bool      // Services await a trial
	blocked      bool      // and no write can pass until then
	returning    bool      // Services have passed one, and await a rewrite
	quarantineAt time.Time // of the next retry; zero without a quarantine
}

// pace is what earlier steps have decided about the next ones.
type pace struct {
	// cheapDeletes says that deleting rules or chains costs far less than adding them.
	cheapDeletes bool

	// The earliest times of steps. rewriteAt is for MinSyncPeriod.
	withdrawAt, urgentAt, rewriteAt, rebalanceAt, trialAt time.Time
	trialTook                                             time.Duration
	// garbageSince is when unused chains were first left.
	garbageSince time.Time

	additions bool // the queue has more than spreads to even
	urgent    bool // an endpoint has left, and only a rewrite can take it out
	retryNow  bool // the cause of the last failure has been set aside
}

// next returns the step to take, and from when on. It is pure.
func (p pace) next(s situation, now time.Time) (step, time.Time) {
	switch {
	case !s.started && s.Empty():
		return rest, time.Time{}
	case s.blocked: // No write can pass, so a rest would only prolong that.
		return trial, time.Time{}
	case s.unfinished && p.retryNow:
		return rewrite, time.Time{}
	case s.unfinished:
		return rewrite, s.notBefore
	}
	// Of the steps that are due, the one offered first goes first.
	best, bestAt := rest, time.Time{}
	offer := func(wanted bool, next step, at time.Time) {
		if wanted && (best == rest || bestAt.After(now) && at.Before(bestAt)) {
			best, bestAt = next, at
		}
	}
	trialAt, trying := p.trialAt, s.searching || !s.quarantineAt.IsZero()
	if !s.searching {
		trialAt = later(trialAt, s.quarantineAt)
	}
	offer(s.Unseen, examine, p.withdrawAt)
	offer(trying && !p.urgent, trial, later(trialAt.Add(trialDelayFactor*p.trialTook), s.notBefore))
	offer(!s.Empty() || s.returning, rewrite, p.rewriteTime(s))
	offer(trying, trial, later(trialAt, s.notBefore))
	offer(s.garbage && !s.searching, collect, p.collectTime(s, now))
	return best, bestAt
}

func (p pace) rewriteTime(s situation) time.Time {
	switch {
	case p.urgent && p.cheapDeletes && !s.failing && p.urgentAt.Before(s.notBefore):
		return p.urgentAt
	case p.urgent: // Without cheap deletes the rest is for others to get the xtables lock.
		return s.notBefore
	case p.additions || s.Unseen || s.Node || s.returning:
		return later(s.notBefore, p.rewriteAt)
	}
	return later(s.notBefore, p.rewriteAt, p.rebalanceAt)
}

// collectTime lets changes go first where deleting a chain costs as much as any write.
func (p pace) collectTime(s situation, now time.Time) time.Time {
	if p.cheapDeletes || !p.garbageSince.IsZero() && now.Sub(p.garbageSince) > collectDelay {
		return time.Time{}
	}
	return s.notBefore
}

func later(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
