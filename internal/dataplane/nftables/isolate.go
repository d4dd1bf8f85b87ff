package nftables

import (
	"context"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

const (
	// trialTable only ever exists inside a transaction that is undone.
	trialTable = "sluice-trial"
	// searchLimit is how long one search may keep the loop. The next failed write carries on.
	searchLimit = 500 * time.Millisecond
)

// try asks the kernel whether it would take a table with just these Services.
// It reports whether they all fitted into the question. The table has no base
// chains: each hook that is taken back drops what other programs have in NFQUEUE.
func (p *plane) try(services ...*model.Resolved) (whole bool, err error) {
	alone := plan.New(p.plan.Node)
	for _, r := range services {
		alone.Set(r.Service.Name, p.supported(r))
	}
	table := kernel.Table{Family: p.table.Family, Name: trialTable}
	d := newDelta(newMirror(p.layout, nil), table, false)
	d.unhooked = true
	d.compare(nil, alone, nil)
	d.fill(d.prepare, d.prepare)
	return p.session.Try(d.prepare)
}

// rejects is false also if the node's trouble keeps the kernel from judging a Service.
func (p *plane) rejects(r *model.Resolved) bool {
	_, err := p.try(r)
	return kernel.ContentAtFault(err)
}

// isolate looks for the Services that make the kernel reject a write, by trying
// them in halves. It reports whether it has put any in quarantine.
func (p *plane) isolate(ctx context.Context) (found bool) {
	if _, err := p.try(); err != nil {
		return false // The fault is no Service's.
	}
	var suspects []*model.Resolved
	for name, r := range p.plan.Services() {
		if p.staged.services[name] || p.staged.repairing {
			suspects = append(suspects, r)
		}
	}
	for groups, start := [][]*model.Resolved{suspects}, time.Now(); len(groups) > 0 && ctx.Err() == nil; {
		group := groups[len(groups)-1]
		groups = groups[:len(groups)-1]
		switch whole, err := p.try(group...); {
		case err != nil && !kernel.ContentAtFault(err):
			return found
		case len(group) > 1 && (err != nil || !whole):
			groups = append(groups, group[len(group)/2:], group[:len(group)/2])
		case len(group) == 1 && err != nil:
			p.setAside(ctx, group[0], err)
			found = true
		}
		if found && time.Since(start) > searchLimit {
			break
		}
	}
	return found
}

// setAside takes a Service back to its last good rules. If it has none, or those
// fail too, it gets simpler ones: a Service that works without affinity or
// refuses at once is better than one whose clients time out.
func (p *plane) setAside(ctx context.Context, rejected *model.Resolved, cause error) {
	name := rejected.Service.Name
	if p.quarantined[name] == nil {
		p.quarantined[name] = quarantine.New(rejected.Service.UID)
		klog.FromContext(ctx).Error(cause, "The kernel rejects a Service's rules; it is in quarantine and keeps its last good ones", "service", name.String())
	}
	p.quarantined[name].Postpone(cause)
	fallback := p.lastGood(rejected)
	if fallback == nil || p.rejects(fallback) {
		for fallback = rejected.Simplified(); fallback != nil && p.rejects(fallback); {
			fallback = fallback.Simplified()
		}
	}
	p.stage(name, fallback)
}

// lastGood returns what the kernel has of a Service, less what it has given up, or nil.
func (p *plane) lastGood(wanted *model.Resolved) *model.Resolved {
	if p.written != nil {
		return heldBack(p.written.Service(wanted.Service.Name), wanted)
	}
	if p.adopted == nil {
		return nil
	}
	return p.adopted.Served(wanted)
}

func heldBack(good, wanted *model.Resolved) *model.Resolved {
	if good == nil || good.Service.UID != wanted.Service.UID {
		return nil
	}
	kept, _ := quarantine.Keep(good, wanted)
	return kept
}

// admit returns the form in which a changed Service goes into the plan.
func (p *plane) admit(ctx context.Context, s dataplane.Service) *model.Resolved {
	q := p.quarantined[s.Name]
	if q != nil && s.Resolved != nil && s.Resolved.Service.UID == q.UID {
		q.RetrySoon()
		return heldBack(p.plan.Service(s.Name), s.Resolved)
	}
	p.quarantined.Release(ctx, s.Name)
	return s.Resolved
}

// nextTrial returns the quarantined Service that is due first, and zero if there is none.
func (p *plane) nextTrial() (model.Name, time.Time) {
	if len(p.quarantined) == 0 {
		return model.Name{}, time.Time{}
	}
	name := slices.MinFunc(slices.Collect(maps.Keys(p.quarantined)), func(a, b model.Name) int {
		return p.quarantined[a].RetryAt.Compare(p.quarantined[b].RetryAt)
	})
	return name, p.quarantined[name].RetryAt
}

// tryNext gives a quarantined Service another chance.
func (p *plane) tryNext(ctx context.Context) {
	name, _ := p.nextTrial()
	current, wanted := p.plan.Service(name), p.Queue.Current(name)
	var err error
	if wanted != nil {
		_, err = p.try(wanted)
	}
	if err == nil {
		p.quarantined.Release(ctx, name)
		p.stage(name, wanted)
		return
	}
	p.quarantined[name].Postpone(err)
	// One that has to do without its affinity still follows its endpoints. A rollout would leave it none.
	if wanted.Service.AffinitySeconds > 0 && (current == nil || current.Service.AffinitySeconds == 0) {
		if simple := wanted.Simplified(); simple != nil && !p.rejects(simple) {
			p.stage(name, simple)
		}
	}
}
