package nftables

import (
	"context"
	"errors"
	"maps"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// staged is what the plan has and the kernel may not.
type staged struct {
	services  map[model.Name]bool
	frontends map[plan.Frontend]bool
	open      bool // a Commit is owed
	full      bool // it covers every Service
	repairing bool // another program has changed the table
	failures  int  // of writes, each of which may have committed a part
}

func newStaged() staged {
	return staged{services: map[model.Name]bool{}, frontends: map[plan.Frontend]bool{}}
}

// prune forgets what has come and gone since the last commit, so that nothing piles
// up while writes fail. The mirror reads again whatever a failed write concerned.
func (s staged) prune(written, wanted *plan.Plan) {
	maps.DeleteFunc(s.services, func(name model.Name, _ bool) bool { return wanted.Service(name) == nil })
	maps.DeleteFunc(s.frontends, func(f plan.Frontend, _ bool) bool { return !serves(written, f) && !serves(wanted, f) })
}

func serves(p *plan.Plan, f plan.Frontend) (served bool) {
	if p != nil {
		_, served = p.Winner(f)
	}
	return served
}

// newBackoff starts short: a first failure is mostly a race with another program.
func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: 25 * time.Millisecond, Factor: 2, Jitter: 0.25, Cap: 8 * time.Second, Steps: math.MaxInt}
}

// take puts what is queued into the plan.
func (p *plane) take(ctx context.Context) {
	p.staged.open = true
	if p.Queue.Backlog().Empty() {
		return
	}
	change := p.Queue.Take()
	p.plan.SetNode(change.Node)
	p.staged.full = p.staged.full || change.Full
	for _, s := range change.Services {
		p.stage(s.Name, p.admit(ctx, s))
	}
}

func (p *plane) stage(name model.Name, r *model.Resolved) {
	p.plan.Set(name, p.supported(r))
	p.staged.services[name], p.staged.open = true, true
}

// write makes the table match the plan.
func (p *plane) write(ctx context.Context) dataplane.Result {
	start := time.Now()
	result := dataplane.Result{Kind: dataplane.Rewrite, Full: p.staged.full, Written: map[string]int{}}
	d, err := p.compare()
	if err == nil {
		p.Queue.Leaving(p.leaving())
		if err = p.send(ctx, d, &result); err != nil {
			p.lookForCause()
			d.failed(p.mirror)
		}
	}
	now := time.Now()
	result.Duration = now.Sub(start)
	if err != nil {
		result.Failure = p.fail(ctx, err)
		return result
	}
	d.succeeded(p.mirror)
	if result.Transactions > 0 {
		p.pace.restUntil, p.pace.changeAt = now.Add(min(result.Duration, maxRest)), now.Add(p.MinSyncPeriod)
	}
	for _, name := range d.released {
		p.released[name] = now
	}
	if p.pace.collectAt.IsZero() && (len(d.released) > 0 || p.written == nil || p.staged.repairing || p.staged.failures > 0) {
		p.pace.collectAt = now.Add(grace)
	}
	result.Commit = p.commit()
	return result
}

// lookForCause reports a flush that has made a write fail, before the retry repairs it unseen.
func (p *plane) lookForCause() {
	if p.written != nil && p.staged.failures == 0 && !p.staged.repairing {
		_ = p.drift.look(false) // The retry reads the table, and fails if it cannot.
		p.announceFindings()
	}
}

// compare reads what is stale, and works out what to write.
func (p *plane) compare() (*delta, error) {
	for _, f := range p.plan.Touched() {
		p.staged.frontends[f] = true
	}
	read := p.mirror.refresh
	if p.written == nil {
		read = p.drift.readAtStart
	}
	if err := read(); err != nil {
		return nil, err
	}
	if p.written == nil && p.adopted == nil {
		if err := p.adopt(); err != nil {
			return nil, err
		}
	}
	var affected map[plan.Frontend]bool
	if p.written != nil {
		affected = layout.Affected(p.touched(), p.written, p.plan)
		if !reflect.DeepEqual(p.written.Node, p.plan.Node) {
			affected[plan.Frontend{}] = true
		}
	}
	d := newDelta(p.mirror, p.table, p.mirror.misshapen)
	if d.compare(p.written, p.plan, affected); d.clash {
		d = newDelta(p.mirror, p.table, true)
		d.compare(p.written, p.plan, affected)
	}
	return d, nil
}

func (p *plane) touched() []plan.Frontend { return slices.Collect(maps.Keys(p.staged.frontends)) }

func (p *plane) leaving() []plan.Frontend {
	return slices.DeleteFunc(p.touched(), func(f plan.Frontend) bool { return serves(p.plan, f) })
}

func (p *plane) send(ctx context.Context, d *delta, result *dataplane.Result) error {
	commit := func(batch *kernel.Batch) error {
		transactions, err := p.session.Commit(batch)
		result.Transactions += transactions
		result.Written[layout.Table] += batch.Changes
		return err
	}
	change, finish := kernel.NewBatch(p.table), kernel.NewBatch(p.table)
	if d.anew {
		// An earlier proxy's table still serves, and must not go before the new one is whole.
		change, d.prepare = d.prepare, change
		change.Atomic = p.written == nil
	}
	d.fill(change, finish)
	if err := commit(d.prepare); err != nil {
		return err
	}
	if p.adopted != nil && !d.anew {
		p.inheritAffinity(ctx)
	}
	if err := commit(change); err != nil {
		return err
	}
	if len(d.rewrites) > 0 { // A time-out is part of a rule.
		p.shortenAffinity(ctx)
	}
	return commit(finish)
}

func (p *plane) fail(ctx context.Context, err error) *dataplane.Failure {
	p.staged.open, p.staged.failures = true, p.staged.failures+1
	p.staged.prune(p.written, p.plan)
	failure := &dataplane.Failure{Err: err, Cause: causeOf(err)}
	// The retry of a first failure works from a fresh reading, which is mostly all that it takes.
	if p.staged.failures > 1 && kernel.ContentAtFault(err) && p.isolate(ctx) {
		p.backoff = newBackoff()
	}
	p.pace.retryAt = time.Now().Add(p.backoff.Step())
	failure.RetryAt = p.pace.retryAt
	return failure
}

func causeOf(err error) string {
	if errors.Is(err, unix.EMSGSIZE) {
		return "too_long"
	}
	if kernel.ContentAtFault(err) {
		return "rejected"
	}
	return "system"
}

func (p *plane) commit() *dataplane.Commit {
	p.written = p.plan.Snapshot()
	c := &dataplane.Commit{
		Plan: p.written, Rules: layout.View{Layout: p.layout, Plan: p.written}, Size: map[string]int{layout.Table: p.mirror.size()},
		Touched: p.touched(), Rescan: p.staged.repairing || p.staged.failures > 0, Quarantined: p.quarantined.List(p.table.Family),
	}
	if p.adopted != nil {
		c.Vanished = map[plan.Frontend][]netip.AddrPort{}
		for f, endpoints := range p.adopted.Endpoints {
			if !serves(p.written, f) {
				c.Vanished[f] = endpoints
			}
		}
		c.Touched = slices.AppendSeq(c.Touched, maps.Keys(c.Vanished))
	}
	p.staged, p.adopted, p.backoff = newStaged(), nil, newBackoff()
	return c
}
