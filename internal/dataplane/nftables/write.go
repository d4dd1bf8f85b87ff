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
	frontends []plan.Frontend
	open      bool // a Commit is owed
	full      bool // it covers every Service
	repairing bool // another program has changed the table
	failures  int  // of writes, each of which may have committed a part
}

func newStaged() staged { return staged{services: map[model.Name]bool{}} }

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
	p.plan.Node, p.staged.full = change.Node, p.staged.full || change.Full
	for _, s := range change.Services {
		p.stage(s.Name, p.admit(ctx, s))
	}
}

func (p *plane) stage(name model.Name, r *model.Resolved) {
	p.plan.Set(name, r)
	p.staged.services[name], p.staged.open = true, true
}

// write makes the table match the plan.
func (p *plane) write(ctx context.Context) dataplane.Result {
	start, owed := time.Now(), p.staged.open
	result := dataplane.Result{Kind: dataplane.Rewrite, Full: p.staged.full, Written: map[string]int{}}
	d, err := p.compare()
	if err == nil {
		p.Queue.Leaving(p.leaving())
		if err = p.send(ctx, d, &result); err != nil {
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
	if !owed && !p.staged.repairing { // An audit.
		if result.Transactions == 0 {
			return dataplane.Result{}
		}
		p.drift, p.staged.repairing = append(p.drift, "the nftables table "+layout.Table+" had changed unnoticed"), true
		p.pace.auditAt = now // There may be more.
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

// compare reads what is stale, and works out what to write.
func (p *plane) compare() (*delta, error) {
	p.listen()
	if err := p.mirror.refresh(); err != nil {
		return nil, err
	}
	if p.written == nil && p.adopted == nil {
		p.adopted = p.mirror.adoption()
	}
	p.staged.frontends = append(p.staged.frontends, p.plan.Touched()...)
	var affected map[plan.Frontend]bool
	if p.written != nil {
		affected = layout.Affected(p.staged.frontends, p.written, p.plan)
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

func (p *plane) leaving() []plan.Frontend {
	return slices.DeleteFunc(slices.Clone(p.staged.frontends), func(f plan.Frontend) bool {
		_, served := p.plan.Winner(f)
		return served
	})
}

func (p *plane) send(ctx context.Context, d *delta, result *dataplane.Result) error {
	commit := func(batch *kernel.Batch) error {
		transactions, err := p.session.Commit(batch)
		result.Transactions += transactions
		result.Written[layout.Table] += batch.Changes
		if transactions > 1 {
			result.TooLong++
		}
		return err
	}
	change, finish := kernel.NewBatch(p.table), kernel.NewBatch(p.table)
	if d.anew { // The old table must not go before the new one is whole.
		change, d.prepare = d.prepare, change
	}
	d.fill(change, finish)
	if err := commit(d.prepare); err != nil {
		return err
	}
	if p.adopted != nil && p.adopted.fromKubeProxy && !d.anew {
		p.inheritAffinity(ctx)
	}
	if err := commit(change); err != nil {
		return err
	}
	return commit(finish)
}

func (p *plane) fail(ctx context.Context, err error) *dataplane.Failure {
	p.staged.open, p.staged.failures = true, p.staged.failures+1
	failure := &dataplane.Failure{Err: err, Cause: causeOf(err)}
	// The retry of a first failure works from a fresh reading, which is mostly all that it takes.
	if p.staged.failures > 1 && failure.Cause == "rejected" && p.isolate(ctx) {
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
	if _, rejected := errors.AsType[*kernel.Rejection](err); rejected && !errors.Is(err, unix.EPERM) {
		return "rejected"
	}
	return "system"
}

func (p *plane) commit() *dataplane.Commit {
	p.written = p.plan.Snapshot()
	c := &dataplane.Commit{
		Plan: p.written, Rules: layout.View{Layout: p.layout, Plan: p.written}, Size: map[string]int{layout.Table: p.mirror.size()},
		Touched: p.staged.frontends, Rescan: p.staged.repairing || p.staged.failures > 0, Quarantined: p.quarantined.List(p.table.Family),
	}
	if p.adopted != nil {
		c.Vanished = map[plan.Frontend][]netip.AddrPort{}
		for f, endpoints := range p.adopted.Endpoints {
			if _, served := p.written.Winner(f); !served {
				c.Vanished[f] = endpoints
			}
		}
		c.Touched = slices.AppendSeq(c.Touched, maps.Keys(c.Vanished))
	}
	p.staged, p.adopted, p.backoff = newStaged(), nil, newBackoff()
	return c
}
