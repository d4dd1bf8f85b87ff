package reconciler

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// leavingLimit bounds the wait for Observer.Leaving.
const leavingLimit = 500 * time.Millisecond

// staged is what the plan has and the kernel may not.
type staged struct {
	services  map[model.Name]bool
	frontends map[plan.Frontend]bool
	vanished  map[plan.Frontend][]netip.AddrPort

	pending   bool // a Commit is owed
	full      bool // it covers every Service
	repairing bool // another program has changed the rules
	failed    bool // a write has failed, and may have committed any part of itself
}

func newStaged() staged {
	return staged{
		services: map[model.Name]bool{}, frontends: map[plan.Frontend]bool{},
		vanished: map[plan.Frontend][]netip.AddrPort{},
	}
}

// stage puts a Service into the plan, or with nil takes it out.
func (r *Reconciler) stage(name model.Name, service *model.Resolved) {
	r.plan.Set(name, service)
	r.staged.services[name], r.staged.pending = true, true
}

// examine looks at the new changes, and reports whether it has staged a withdrawal.
// Endpoints that no withdrawal can take out make the next write urgent. The
// Services stay queued for that write, which also evens their spread.
func (r *Reconciler) examine() bool {
	alone := !r.staged.pending // A withdrawal can carry nothing else.
	for _, s := range r.Queue.Peek() {
		var left *model.Resolved
		if alone {
			left = r.Plane.Withdrawn(s.Name, s.Resolved)
		}
		if left != nil {
			r.stage(s.Name, left)
		}
		r.pacer.urgent = r.pacer.urgent || plan.LosesEndpoints(r.plan.Service(s.Name), s.Resolved)
		r.pacer.additions = r.pacer.additions || left == nil || plan.LosesEndpoints(s.Resolved, left)
	}
	return alone && r.staged.pending
}

// write applies the plan. It is called with the lock, so that it has the newest
// state, and gives the lock back.
func (r *Reconciler) write(ctx context.Context, result Result) {
	var err error
	if result.Kind == Rewrite {
		err = r.prepare(ctx)
	}
	if stopped := r.Observer.Leaving(r.leaving()); stopped != nil && err == nil {
		// Nothing waits under the lock.
		r.Plane.Unlock()
		select {
		case <-stopped:
		case <-time.After(leavingLimit):
		}
		r.pacer.resume = true
		return
	}
	defer r.Observer.Writing()()
	var applied dataplane.Applied
	if err == nil {
		applied, err = r.Plane.Apply(ctx, dataplane.Change{
			Plan: r.plan.Snapshot(), Services: r.staged.services, Frontends: r.staged.frontends,
			Withdrawal: result.Kind == Withdraw,
		})
		r.forgetShortLived()
		if dataplane.CauseOf(err) == dataplane.Rejected {
			r.search.rejection = err
		}
	}
	result.Cost = r.Plane.Unlock()
	if result.Kind == Reweigh {
		result.Pause = r.pacer.reweighed(result)
	} else {
		r.pacer.wrote(result, r.MinSyncPeriod)
	}
	r.finish(ctx, result, applied, err)
}

// prepare takes the queue into the plan.
func (r *Reconciler) prepare(ctx context.Context) error {
	if r.committed == nil && r.adopted == nil {
		if err := r.adopt(ctx); err != nil {
			return err
		}
	}
	p := r.pacer
	if !p.resume {
		p.urgent, p.additions, p.rebalanceAt = false, false, time.Time{}
		batch := r.Queue.Take()
		r.plan.SetNode(batch.Node)
		r.staged.full = r.staged.full || batch.Full
		for _, s := range batch.Services {
			r.stage(s.Name, r.admit(ctx, s))
		}
	}
	p.resume, r.staged.pending = false, true
	if r.adopted != nil {
		r.noteVanished(*r.adopted)
	}
	if !r.staged.failed {
		return nil
	}
	inKernel, err := r.Plane.Read(ctx)
	r.noteVanished(inKernel)
	return err
}

// noteVanished finds the frontends that were deleted while no proxy ran or writes
// failed. Only the kernel's rules know their endpoints, and their flows are stale.
func (r *Reconciler) noteVanished(inKernel dataplane.Adopted) {
	for frontend, endpoints := range inKernel.Endpoints {
		if !serves(r.plan, frontend) {
			r.staged.frontends[frontend] = true
			r.staged.vanished[frontend] = model.Union(r.staged.vanished[frontend], endpoints)
		}
	}
}

// leaving stages the frontends that have changed since its last call, and returns
// those that are gone.
func (r *Reconciler) leaving() (gone []plan.Frontend) {
	for _, frontend := range r.plan.Touched() {
		r.staged.frontends[frontend] = true
		if !serves(r.plan, frontend) && serves(r.committed, frontend) {
			gone = append(gone, frontend)
		}
	}
	return gone
}

// forgetShortLived drops what came and went between two commits, once the plane
// has seen it go. It would pile up while writes keep failing.
func (r *Reconciler) forgetShortLived() {
	if !r.staged.failed {
		return
	}
	maps.DeleteFunc(r.staged.services, func(name model.Name, _ bool) bool {
		return r.plan.Service(name) == nil && (r.committed == nil || r.committed.Service(name) == nil)
	})
	maps.DeleteFunc(r.staged.frontends, func(f plan.Frontend, _ bool) bool {
		return !serves(r.plan, f) && !serves(r.committed, f) && r.staged.vanished[f] == nil
	})
}

// serves reports whether a plan, which may be nil, has a frontend.
func serves(p *plan.Plan, frontend plan.Frontend) bool {
	if p == nil {
		return false
	}
	_, served := p.Winner(frontend)
	return served
}

// finish tells the Observer of a write, which is committed unless it failed.
func (r *Reconciler) finish(ctx context.Context, result Result, applied dataplane.Applied, err error) {
	if err != nil && ctx.Err() != nil {
		return
	}
	result.Full = r.staged.full
	retry := &r.pacer.retry
	if err == nil {
		retry.Reset()
		result.Commit = r.commit(ctx, applied)
	} else {
		retry.Fail()
		r.staged.pending, r.staged.failed, r.pacer.resume = true, true, false
		result.Failure = &Failure{err, retry.Step, latest(retry.Until, r.pacer.restUntil)}
	}
	r.Observer.Wrote(result)
}

func (r *Reconciler) commit(ctx context.Context, applied dataplane.Applied) *Commit {
	for name := range r.search.passed {
		r.quarantined.release(ctx, name)
	}
	if _, garbage := r.Plane.GarbageAt(); garbage && r.pacer.garbageSince.IsZero() {
		r.pacer.garbageSince = time.Now()
	}
	r.committed = r.plan.Snapshot()
	c := &Commit{
		Applied: applied, Plan: r.committed,
		Services: r.staged.services, Touched: slices.Collect(maps.Keys(r.staged.frontends)),
		Vanished: r.staged.vanished, Rescan: r.staged.repairing || r.staged.failed,
		Quarantined: r.quarantined.list(r.plan.Node.Family),
	}
	for name := range r.search.suspects {
		if r.quarantined[name] == nil {
			c.SetAside = append(c.SetAside, name)
		}
	}
	r.staged, r.adopted = newStaged(), nil
	r.search.passed, r.search.rejections = map[model.Name]bool{}, 0
	return c
}

// collect deletes unused rules, and gives the lock back.
func (r *Reconciler) collect(ctx context.Context, result Result) {
	p := r.pacer
	err := r.Plane.Collect(ctx)
	result.Kind, result.Cost = Collect, r.Plane.Unlock()
	p.rest(result.Cost)
	switch {
	case err == nil:
		p.collectRetry.Reset()
		p.garbageSince = time.Time{}
	case ctx.Err() != nil:
		return
	default:
		p.collectRetry.Fail()
		result.Failure = &Failure{err, p.collectRetry.Step, p.collectRetry.Until}
		r.staged.pending = true // A write reads again what the failure has left unknown.
	}
	r.Observer.Wrote(result)
}
