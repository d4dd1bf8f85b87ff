package iptables

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// staged is what has been rendered and not yet committed.
type staged struct {
	services  map[model.Name]stagedService
	frontends map[plan.Frontend]bool
	vanished  map[plan.Frontend][]netip.AddrPort
	full      bool // it covers every Service
	open      bool // a rewrite has begun, or there is news for a Commit
	failed    bool // a rewrite has failed, and may have committed any part of itself
	repairing bool // another program has changed the rules

	rejected *iptrestore.Error // the kernel's last answer to it
}

type stagedService struct {
	good      rules.Version // what was last committed
	rewritten bool          // it has rules that the kernel has not seen
}

func newStaged() staged {
	return staged{services: map[model.Name]stagedService{}, frontends: map[plan.Frontend]bool{}, vanished: map[plan.Frontend][]netip.AddrPort{}}
}

func (s *staged) empty() bool { return !s.open && !s.repairing && len(s.services) == 0 }

// stage changes a Service's rules.
func (p *plane) stage(name model.Name, v rules.Version, rewritten bool) {
	current := p.rules.Get(name)
	if v == current {
		return
	}
	s, again := p.staged.services[name]
	if !again {
		s.good = current
	}
	s.rewritten = (s.rewritten || rewritten) && v.Current != nil
	p.staged.services[name] = s
	p.rules.Set(name, v)
}

// flush hands what was staged to the writer.
func (p *plane) flush(ctx context.Context) {
	p.createSets(ctx)
	chains, frontends := p.rules.Flush()
	for _, chain := range chains {
		if texts, wanted := p.rules.Chain(chain); !wanted {
			p.writer.Delete(chain)
		} else if err := p.writer.Set(chain, texts); err != nil {
			klog.FromContext(ctx).Error(err, "Keeping a chain as it is")
		}
	}
	var leaving []plan.Frontend
	for _, frontend := range frontends {
		p.staged.frontends[frontend] = true
		if _, served := p.rules.Plan().Winner(frontend); !served {
			leaving = append(leaving, frontend)
		}
	}
	p.Queue.Leaving(leaving)
}

// withdraw takes out the endpoints that have left by deleting their rules, where
// that is cheap, and asks for an urgent rewrite where not. The Services stay
// queued for the rewrite that evens their spread.
func (p *plane) withdraw(ctx context.Context) dataplane.Result {
	for _, s := range p.Queue.Peek() {
		v, outcome := p.rules.Get(s.Name), rules.NoneLeave
		if p.pace.cheapDeletes {
			v, outcome = p.options.Withdraw(v, s.Resolved)
			p.stage(s.Name, v, false)
		}
		p.pace.urgent = p.pace.urgent || plan.LosesEndpoints(v.Current, s.Resolved)
		p.pace.additions = p.pace.additions || outcome != rules.Withdrawn || plan.LosesEndpoints(s.Resolved, v.Current)
	}
	if p.staged.empty() {
		return dataplane.Result{}
	}
	p.flush(ctx)
	written, err := p.writer.Apply(ctx, nil)
	p.pace.withdrawAt = time.Now().Add(withdrawRestFactor * written.CPU)
	if p.pace.rebalanceAt.IsZero() {
		p.pace.rebalanceAt = time.Now().Add(rebalanceDelay)
	}
	return p.finish(ctx, dataplane.Withdraw, written, err)
}

// rewrite brings every queued Service up to date, and repairs what has drifted.
func (p *plane) rewrite(ctx context.Context) dataplane.Result {
	// After a rejection the rest goes in alone, or new changes could spoil it again.
	alone, urgent := p.pace.retryNow && p.adopted == nil, p.pace.urgent
	if p.pace.retryNow, p.staged.open = false, true; !alone {
		p.pace.urgent, p.pace.additions, p.pace.rebalanceAt = false, false, time.Time{}
	}
	written, err := p.writer.Apply(ctx, func() {
		p.lockFree()
		if !alone {
			p.render(ctx)
		}
		p.flush(ctx)
		p.noteVanished()
	})
	if written.Restores > 0 {
		p.pace.rewriteAt = time.Now().Add(p.MinSyncPeriod)
	}
	if urgent {
		p.pace.urgentAt = time.Now().Add(urgentRestFactor * written.CPU)
	}
	p.staged.failed = p.staged.failed || err != nil
	if rejection, ok := errors.AsType[*iptrestore.Error](err); ok && rejection.Cause == iptrestore.CauseRejected && p.rules != nil {
		p.suspect(ctx, rejection)
	}
	return p.finish(ctx, dataplane.Rewrite, written, err)
}

// render runs once the writer has the lock, so it sees the newest state.
func (p *plane) render(ctx context.Context) {
	change := p.Queue.Take()
	p.options.Policy, p.staged.full = change.Node.Policy, p.staged.full || change.Full
	if p.rules == nil {
		p.rules, p.adopted = rules.New(p.options, change.Node.NodePorts), new(p.inKernel())
		if slices.ContainsFunc(p.dispatchInKernel(), rules.IsIPVSModes) {
			p.writer.FilterLast()
		}
	} else {
		p.rules.Configure(p.options, change.Node.NodePorts)
	}
	p.rules.Plan().SetNode(change.Node)
	for _, s := range append(change.Services, p.returning()...) {
		q, current := p.quarantined[s.Name], p.rules.Get(s.Name)
		if q != nil && (s.Resolved == nil || s.Resolved.Service.UID != q.UID) {
			p.quarantined.Release(ctx, s.Name)
			q = nil
		}
		switch {
		case s.Resolved == nil, p.search.passed[s.Name]:
			delete(p.search.waiting, s.Name)
			p.stage(s.Name, rules.Even(s.Resolved), true)
			continue
		case q != nil:
			q.RetrySoon()
		case p.search.waiting[s.Name], len(p.search.waiting) > 0 && reshaped(current.Current, s.Resolved):
			// Rejected Services come in batches, and each would cost a failed write.
			p.search.waiting[s.Name] = true
			p.search.hurry(s.Name)
		default:
			p.stage(s.Name, rules.Even(s.Resolved), true)
			continue
		}
		p.holdBack(s.Name, current, s.Resolved, false)
	}
}

// noteVanished finds the frontends that were deleted while no proxy ran or writes
// failed. Only the kernel's rules know their endpoints, and their flows are stale.
func (p *plane) noteVanished() {
	found := p.adopted
	if p.staged.failed {
		found = new(p.inKernel())
	}
	if found == nil {
		return
	}
	for frontend, endpoints := range found.Endpoints {
		if _, served := p.rules.Plan().Winner(frontend); !served {
			p.staged.frontends[frontend] = true
			p.staged.vanished[frontend] = model.Union(p.staged.vanished[frontend], endpoints)
		}
	}
}

func (p *plane) collect(ctx context.Context) dataplane.Result {
	written, err := p.writer.Collect(ctx)
	if written.Restores > 0 {
		p.pace.garbageSince = time.Time{}
	}
	for _, chain := range written.Pinned {
		klog.FromContext(ctx).Error(nil, "Emptied an unused chain but cannot delete it, because another program's rule jumps to it", "chain", chain.String())
	}
	return p.finish(ctx, dataplane.Collect, written, err)
}

// finish describes a write, and commits what was staged if the write worked.
func (p *plane) finish(ctx context.Context, kind string, w iptrestore.Result, err error) dataplane.Result {
	result := dataplane.Result{
		Kind: kind, Full: p.staged.full, Transactions: w.Restores, TooLong: w.TooLong, Written: w.Rules,
		Duration: w.Duration, CPU: w.CPU, LockWait: w.LockWait, LockHold: w.LockHold,
	}
	switch {
	case err != nil:
		result.Failure = &dataplane.Failure{Err: err, Cause: string(cmp.Or(iptrestore.CauseOf(err), iptrestore.CauseSystem)), RetryAt: w.RetryAt}
	case kind != dataplane.Collect:
		result.Commit = p.commit(ctx)
	}
	return result
}

func (p *plane) commit(ctx context.Context) *dataplane.Commit {
	for name, written := range p.search.passed {
		if written {
			delete(p.search.passed, name)
			p.quarantined.Release(ctx, name)
		}
	}
	if p.pace.garbageSince.IsZero() && p.writer.HasGarbage() {
		p.pace.garbageSince = time.Now()
	}
	snapshot := p.rules.Plan().Snapshot()
	c := &dataplane.Commit{
		Plan: snapshot, Rules: view{p.rules.Snapshot(), &snapshot.Node},
		Size:    map[string]int{rules.NAT: p.writer.RuleCount(rules.NAT), rules.Filter: p.writer.RuleCount(rules.Filter)},
		Touched: slices.Collect(maps.Keys(p.staged.frontends)), Vanished: p.staged.vanished, Rescan: p.staged.repairing || p.staged.failed,
		Quarantined: p.quarantined.List(p.Policy.Family), SetAside: slices.AppendSeq(slices.Collect(maps.Keys(p.search.waiting)), maps.Keys(p.search.passed)),
	}
	p.staged, p.adopted = newStaged(), nil
	return c
}
