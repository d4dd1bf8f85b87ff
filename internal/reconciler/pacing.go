package reconciler

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
)

const (
	// rebalanceDelay lets the removals of one scale-down arrive before the
	// rewrite that evens the spread, behind which they would have to wait.
	rebalanceDelay = 250 * time.Millisecond
	// collectDelay is how long changes may keep the deletion of unused rules waiting.
	collectDelay = time.Minute
	// trialDelay is how many times its own duration changes may keep a trial waiting.
	trialDelay = 3
)

// step is something that a Reconciler can do next.
type step uint8

const (
	idle    step = iota
	examine      // look at new changes, and withdraw the endpoints that leave
	write
	trial // ask the kernel about some Services' rules, out of the traffic's way
	collect
	reweigh // write new weights alone
)

// situation is the state of the queue, the plane and the search at one moment.
type situation struct {
	Backlog
	started    bool // the first write has begun
	unfinished bool // the kernel lacks something that is no longer in the queue
	weights    bool // some Services need new weights

	garbage   bool
	garbageAt time.Time

	searching bool      // Services await a trial
	blocked   bool      // and no write can pass until then
	retrialAt time.Time // of the next Service in quarantine; zero if there is none
}

// pacer decides when to take which step.
type pacer struct {
	cheapDeletes bool
	// Changes gather into one batch during the rest after a write, and other
	// programs get the lock. Withdrawals, and the writes that the removal of an
	// endpoint forces out of turn, do not wait for it and have shares of their own.
	writes, withdrawals, urgentWrites *budget.Budget
	weights                           *budget.Budget
	// A deletion that keeps failing delays no change, so it has a backoff of its own.
	retry, collectRetry, lockWait budget.Backoff

	// The earliest times of steps. periodAt is for MinSyncPeriod.
	restUntil, withdrawAt, urgentAt, periodAt, rebalanceAt, trialAt time.Time
	weightsAt                                                       time.Time
	trialTook, weightsTook                                          time.Duration
	// garbageSince is when unused rules were first left.
	garbageSince time.Time

	additions bool // the queue has more than spreads to even
	urgent    bool // an endpoint has left, and only a rewrite can take it out
	// trialWentLast keeps trials from going ahead of changes twice in a row.
	trialWentLast bool
	// weightsWentLast does the same for weights.
	weightsWentLast bool
	// resume says that the next write is of what is staged alone, and comes at once.
	resume bool
}

func newPacer(features dataplane.Features) *pacer {
	return &pacer{
		cheapDeletes: features.CheapDeletes, writes: features.Writes, weights: weightBudget(features),
		withdrawals: &budget.Budget{Share: 0.075}, urgentWrites: &budget.Budget{Share: 0.05},
		retry:        budget.Backoff{First: 100 * time.Millisecond, Last: 15 * time.Second},
		collectRetry: budget.Backoff{First: time.Second, Last: time.Minute},
		lockWait:     budget.Backoff{First: 2 * time.Second, Last: time.Minute},
	}
}

// patience is how long to wait for the lock before saying who has it.
func (p *pacer) patience() time.Duration { return max(time.Second, p.lockWait.Step) }

func (p *pacer) gotLock() { p.lockWait.Reset() }

// lockBusy follows a wait so long that the write should have the newest state.
func (p *pacer) lockBusy() {
	p.lockWait.Fail()
	p.resume = false
}

// next returns the step to take, and from when on. It is pure.
func (p *pacer) next(s situation, now time.Time) (step, time.Time) {
	notBefore := latest(p.restUntil, p.retry.Until)
	switch {
	case !s.started && s.Empty():
		return idle, time.Time{}
	case s.blocked: // No write can pass, so a rest would only prolong that.
		return trial, p.retry.Until
	case s.unfinished && p.resume:
		return write, time.Time{}
	case s.unfinished && s.Unseen && notBefore.After(now):
		return examine, time.Time{}
	case s.unfinished && p.urgent:
		return write, latest(p.writeAt(s), p.retry.Until)
	case s.unfinished || !s.started:
		return write, notBefore
	}
	// Of the steps that are due, the one offered first goes first.
	best, bestAt := idle, time.Time{}
	offer := func(wanted bool, next step, times ...time.Time) {
		at := latest(times...)
		if wanted && (best == idle || bestAt.After(now) && at.Before(bestAt)) {
			best, bestAt = next, at
		}
	}
	trying, trialAt := s.searching || !s.retrialAt.IsZero(), p.trialAt
	if !s.searching {
		trialAt = latest(trialAt, s.retrialAt)
	}
	collecting, collectAt := s.garbage && !s.searching, latest(s.garbageAt, p.collectRetry.Until)
	overdue := !p.garbageSince.IsZero() && now.Sub(p.garbageSince) > collectDelay

	offer(s.Unseen && p.cheapDeletes, examine, p.withdrawAt)
	offer(trying && !p.trialWentLast, trial, trialAt.Add(trialDelay*p.trialTook), notBefore)
	offer(collecting && overdue, collect, collectAt)
	offer(s.weights && !p.weightsWentLast, reweigh, p.weightsAt)
	offer(!s.Empty(), write, p.writeAt(s))
	offer(s.Unseen, examine, p.withdrawAt)
	offer(trying, trial, trialAt, notBefore)
	offer(collecting && p.cheapDeletes, collect, collectAt)
	offer(collecting, collect, collectAt, notBefore)
	// A change that must wait anyway, as for MinSyncPeriod, keeps no weights from fitting in before it.
	fits := latest(now, p.weightsAt).Add(p.weightsTook).Before(p.writeAt(s))
	offer(s.weights && (s.Empty() || fits), reweigh, p.weightsAt)
	return best, bestAt
}

// writeGoesFirst reports whether a write is due ahead of any trial or collection.
func (p *pacer) writeGoesFirst(s situation, now time.Time) bool {
	s.Unseen = false // The write takes those changes too.
	next, at := p.next(s, now)
	return next == write && !at.After(now)
}

func (p *pacer) writeAt(s situation) time.Time {
	switch {
	case p.urgent && p.cheapDeletes && p.urgentAt.Before(p.restUntil):
		return p.urgentAt
	case p.urgent: // Without cheap deletes the rest may be for others to get the lock.
		return p.restUntil
	case p.additions || s.Unseen || s.Node:
		return latest(p.restUntil, p.periodAt)
	}
	return latest(p.restUntil, p.periodAt, p.rebalanceAt)
}

// rest follows whatever was done under the lock.
func (p *pacer) rest(cost dataplane.Cost) {
	if cost.Charge > 0 {
		p.restUntil = p.writes.Spend(cost.Charge)
	}
}

// wrote follows a withdrawal or a rewrite.
func (p *pacer) wrote(result Result, minSyncPeriod time.Duration) {
	now := time.Now()
	p.trialWentLast = false
	p.weightsWentLast = p.weightsWentLast && result.Kind == Withdraw
	if result.Kind == Rewrite && p.cheapDeletes && result.Began.Before(p.restUntil) {
		p.urgentAt = p.urgentWrites.Spend(result.CPU)
	} else {
		p.rest(result.Cost)
	}
	switch {
	case result.Kind == Withdraw:
		p.withdrawAt = p.withdrawals.Spend(result.CPU)
		if p.rebalanceAt.IsZero() {
			p.rebalanceAt = now.Add(rebalanceDelay)
		}
	case result.Transactions > 0:
		p.periodAt = now.Add(minSyncPeriod)
	}
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
