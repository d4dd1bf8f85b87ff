// Package reconciler keeps one IP family's rules in line with the Services, on
// any data plane. It decides when to write, retries what fails, finds the Services
// that the kernel rejects and keeps those in quarantine.
//
//	Queue -> Reconciler -> dataplane.Plane -> kernel
//	             |
//	             v
//	          Observer
package reconciler

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// Config is what a Reconciler works with.
type Config struct {
	Queue    Queue
	Weights  WeightQueue // may be nil
	Plane    dataplane.Plane
	Observer Observer
	// SyncPeriod is the least time between routine comparisons with the kernel.
	SyncPeriod time.Duration
	// MinSyncPeriod is the least gap between writes. Repairs, and writes that
	// take an endpoint out, do not wait for it.
	MinSyncPeriod time.Duration
	// Hits receives when a packet has got past the rules.
	Hits <-chan struct{}
}

// Reconciler is the only writer of one family's rules.
type Reconciler struct {
	Config

	// plan is what the next write applies, and committed what the last one did.
	plan, committed *plan.Plan
	staged          staged
	// adopted is what an earlier proxy left, from when it is read until the first commit.
	adopted *dataplane.Adopted

	pacer       *pacer
	comparisons comparisons
	search      search
	quarantined quarantines
	// waitingSince is set while another program holds the lock.
	waitingSince time.Time
}

// New returns a Reconciler that does nothing until Run.
func New(config Config) *Reconciler {
	return &Reconciler{
		Config: config, plan: plan.New(plan.Node{}), staged: newStaged(), pacer: newPacer(config.Plane.Features()),
		search:      search{suspects: map[model.Name]bool{}, passed: map[model.Name]bool{}},
		quarantined: quarantines{}, comparisons: newComparisons(),
	}
}

// Run works until ctx ends. It writes nothing while the Queue is still empty.
func (r *Reconciler) Run(ctx context.Context) {
	_ = r.adopt(ctx) // While the lists arrive. After a failure the first write reads again, and reports it.
	checks, due := time.NewTicker(checkPeriod), time.NewTimer(0)
	defer checks.Stop()
	defer due.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return
		case <-r.Queue.Changed():
		case <-due.C:
		case <-r.Hits:
			r.comparisons.prompted = true
			r.ask(ctx, r.mayCompare(dataplane.Findings{}))
		case <-checks.C:
			r.check(ctx)
		case <-r.Plane.Ready():
			r.ask(ctx, r.comparisons.underWay && !r.staged.pending)
		}
		next, at := r.pacer.next(r.situation(), time.Now())
		if next == idle {
			continue
		}
		if !at.After(time.Now()) {
			r.take(ctx, next)
		}
		due.Reset(time.Until(at))
	}
}

func (r *Reconciler) adopt(ctx context.Context) error {
	adopted, err := r.Plane.Read(ctx)
	if err != nil {
		return err
	}
	r.adopted = &adopted
	r.Observer.Adopted(adopted)
	if len(adopted.Endpoints) > 0 {
		klog.FromContext(ctx).Info("Taking over the rules of an earlier proxy",
			"frontends", len(adopted.Endpoints), "rules", adopted.Rules)
	}
	return nil
}

func (r *Reconciler) situation() situation {
	s := situation{
		Backlog: r.Queue.Backlog(), started: r.committed != nil || r.staged.pending, unfinished: r.staged.pending,
		searching: r.search.underWay(), blocked: r.search.blocksWrites(),
	}
	s.Unseen = s.Unseen && r.committed != nil // Until then, every write takes all there is.
	s.weights = r.Weights != nil && r.committed != nil && r.Weights.Pending()
	_, s.retrialAt = r.quarantined.nextDue()
	s.garbageAt, s.garbage = r.Plane.GarbageAt()
	return s
}

// take takes one step.
func (r *Reconciler) take(ctx context.Context, next step) {
	if next == examine && !r.examine() {
		return
	}
	asked := time.Now()
	err := r.Plane.Lock(ctx, r.pacer.patience())
	if busy, ok := errors.AsType[*dataplane.Busy](err); ok {
		r.lockBusy(ctx, asked, busy.Holder)
		return
	}
	result := Result{Kind: Rewrite, Began: time.Now(), LockWait: time.Since(asked)}
	if !r.waitingSince.IsZero() {
		result.LockWait, r.waitingSince = time.Since(r.waitingSince), time.Time{}
		r.Observer.Waiting(nil, 0)
	}
	if err != nil {
		r.finish(ctx, result, dataplane.Applied{}, err)
		return
	}
	r.pacer.gotLock()
	// Changes may have come during the wait, and they go first.
	if (next == trial || next == collect || next == reweigh) && r.pacer.writeGoesFirst(r.situation(), time.Now()) {
		next = write
	}
	switch next {
	case examine:
		result.Kind = Withdraw
		r.write(ctx, result)
	case write:
		r.write(ctx, result)
	case reweigh:
		result.Kind = Reweigh
		r.stageWeights(ctx)
		r.write(ctx, result)
	case trial:
		r.tryNext(ctx)
	case collect:
		r.collect(ctx, result)
	}
}

func (r *Reconciler) lockBusy(ctx context.Context, asked time.Time, holder string) {
	if r.waitingSince.IsZero() {
		r.waitingSince = asked
	}
	waited := time.Since(r.waitingSince).Round(time.Millisecond)
	klog.FromContext(ctx).Info("Waiting for the xtables lock", "holder", holder, "waited", waited)
	r.pacer.lockBusy()
	r.Observer.Waiting(&report.Lock{WaitingSince: r.waitingSince, Holder: holder}, r.pacer.patience())
}
