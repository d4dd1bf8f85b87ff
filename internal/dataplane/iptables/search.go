package iptables

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// search finds the Services that made the kernel reject a write. The kernel
// seldom says which rule it dislikes, so the suspects are set aside, and tried in
// ever smaller groups between the writes of all others. A trial writes to a chain
// that no packet enters.
type search struct {
	groups []group // a stack
	// express has the suspects that lose most by waiting, and are most likely
	// innocent. It takes turns with the stack, so that neither starves the other.
	express     []model.Name
	expressWent bool // last

	// A suspect that has good rules in the kernel, or none, is waiting: it keeps
	// those. Any other is blocking: its new rules stay staged, and so no write
	// can pass before its trial.
	waiting, blocking map[model.Name]bool
	// passed has the Services that passed a trial: false until they are staged,
	// and then true until they are committed.
	passed    map[model.Name]bool
	returning bool // some are false
}

// group is the Services of one trial.
type group struct {
	names []model.Name
	// failure is set once its one Service has failed alone. The next trial is then
	// of harmless rules, so that a fault of the whole kernel blames nobody.
	failure error
	// retry says that these are in quarantine, and that their time has come.
	retry bool
}

func newSearch() search {
	return search{waiting: map[model.Name]bool{}, blocking: map[model.Name]bool{}, passed: map[model.Name]bool{}}
}

func (s *search) push(names []model.Name) {
	if len(names) > 0 {
		s.groups = append(s.groups, group{names: names})
	}
}

// hurry moves a suspect to the express group.
func (s *search) hurry(name model.Name) {
	if slices.Contains(s.express, name) || slices.ContainsFunc(s.groups, func(g group) bool { return len(g.names) == 1 && g.names[0] == name }) {
		return
	}
	s.express = append(s.express, name)
}

// pop takes the next group. Those that went ahead of it in the express group are left out.
func (s *search) pop() (g group) {
	if s.expressWent = len(s.express) > 0 && (!s.expressWent || len(s.groups) == 0); !s.expressWent {
		g, s.groups = s.groups[len(s.groups)-1], s.groups[:len(s.groups)-1]
		return g
	}
	g.names, s.express = s.express, nil
	ahead := sets.New(g.names...)
	for i := range s.groups {
		s.groups[i].names = slices.DeleteFunc(s.groups[i].names, ahead.Has)
	}
	return g
}

func (s *search) underWay() bool { return len(s.groups)+len(s.express) > 0 }

// reshaped reports whether a Service gets kinds of rules that the kernel has not
// yet taken from it: it has changed itself, or gets its first endpoints.
func reshaped(old, next *model.Resolved) bool {
	hasEndpoints := func(p model.Port) bool { return len(p.Cluster) > 0 }
	return old == nil || old.Service != next.Service ||
		!slices.ContainsFunc(old.Ports, hasEndpoints) && slices.ContainsFunc(next.Ports, hasEndpoints)
}

// suspect follows a rejected write.
func (p *plane) suspect(ctx context.Context, rejection *iptrestore.Error) {
	if p.tryHarmless(ctx) != nil { // That also reads the kernel again.
		return
	}
	// A first rejection may be the work of a flush, which the retry repairs.
	again := p.staged.rejected != nil && p.staged.rejected.Chain == rejection.Chain
	p.staged.rejected = rejection
	suspects := p.suspects(again)
	allPassed := !slices.ContainsFunc(suspects, func(name model.Name) bool { return !p.search.passed[name] })
	if owner := p.rules.Owner(rejection.Chain); again && owner != nil && p.search.passed[owner.Service] {
		// Its rules are fine anywhere but in their own chain.
		p.quarantine(ctx, owner.Service, rejection)
		return
	}

	var likely, unlikely, blocking []model.Name
	for _, name := range suspects {
		switch {
		case again || allPassed || !p.canWait(name):
			blocking, p.search.blocking[name] = append(blocking, name), true
		case reshaped(p.staged.services[name].good.Current, p.rules.Get(name).Current):
			likely = append(likely, name)
		default:
			unlikely = append(unlikely, name)
		}
	}
	if len(likely) == 0 { // Otherwise the next write is the trial of the unlikely ones.
		likely = unlikely
	}
	for _, name := range likely {
		if p.quarantined[name] == nil {
			p.search.waiting[name] = true
		}
		rejected := p.rules.Get(name).Current
		good, adopted := p.lastGood(name, rejected)
		if plan.LosesEndpoints(good.Current, rejected) {
			p.search.hurry(name)
		}
		p.revert(name, good, rejected, adopted)
	}
	p.search.push(likely)
	p.search.push(blocking)
	p.pace.trialAt = time.Now()
}

// suspects returns the Services with new rules, and with repairs also those whose
// old rules the kernel has lost: it may no longer take them.
func (p *plane) suspects(repairs bool) []model.Name {
	var names []model.Name
	if repairs || p.adopted != nil {
		names = p.rules.Differing(p.writer.Confirmed)
	}
	for name, s := range p.staged.services {
		// A first write stages every Service, though the kernel may have most.
		if s.rewritten && (repairs || p.adopted == nil) {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, model.CompareNames)
	return slices.Compact(names)
}

// canWait reports whether a suspect loses nothing by going back to its last commit.
func (p *plane) canWait(name model.Name) bool {
	switch {
	case p.staged.repairing, p.search.waiting[name], p.quarantined[name] != nil && !p.search.passed[name]:
		return false
	case p.adopted != nil: // On an empty kernel nobody would be left to go on.
		return len(p.adopted.Endpoints) > 0
	}
	return true
}

// tryNext makes one trial.
func (p *plane) tryNext(ctx context.Context) {
	s, start := &p.search, time.Now()
	if !s.underWay() {
		s.groups = append(s.groups, p.dueForRetry(start))
	}
	g := s.pop()
	g.names = slices.DeleteFunc(g.names, func(name model.Name) bool {
		return !s.waiting[name] && !s.blocking[name] && p.quarantined[name] == nil
	})
	if len(g.names) == 0 {
		return
	}
	err := p.try(ctx, g)
	p.pace.trialTook = time.Since(start)
	p.pace.trialAt = time.Now().Add(p.pace.trialTook)
	switch name := g.names[0]; {
	case errors.Is(err, iptrestore.ErrGaveWay):
		s.groups = append(s.groups, g)
	case err == nil && g.failure != nil:
		p.quarantine(ctx, name, g.failure)
	case err == nil:
		p.pass(g)
	case iptrestore.CauseOf(err) != iptrestore.CauseRejected, g.failure != nil:
		klog.FromContext(ctx).V(2).Info("Gave up the search for a rejected Service", "err", err)
		p.abandonSearch()
	case len(g.names) > 1:
		half := len(g.names) / 2
		s.groups = append(s.groups, group{names: g.names[half:], retry: g.retry}, group{names: g.names[:half], retry: g.retry})
	case p.quarantined[name] != nil && !s.blocking[name]:
		p.quarantined[name].Postpone(err)
		p.followWithoutAffinity(ctx, name)
	default:
		s.groups = append(s.groups, group{names: g.names, failure: err})
	}
}

func (p *plane) try(ctx context.Context, g group) error {
	if g.failure != nil {
		return p.tryHarmless(ctx)
	}
	chains := map[iptrestore.Chain][]string{}
	for _, name := range g.names {
		v := p.rules.Get(name)
		if !p.search.blocking[name] {
			v = rules.Even(p.Queue.Current(name))
		}
		for chain, texts := range p.options.Standalone(v) {
			chains[chain] = append(chains[chain], texts...)
		}
	}
	return p.writer.Try(ctx, chains)
}

// tryHarmless fails if the fault is not in any Service's rules.
func (p *plane) tryHarmless(ctx context.Context) error {
	return p.writer.Try(ctx, map[iptrestore.Chain][]string{
		{Table: rules.NAT, Name: rules.Services}:    {"-p tcp -j DNAT --to-destination :1"},
		{Table: rules.Filter, Name: rules.Services}: {"-p tcp -j REJECT --reject-with tcp-reset"},
	})
}

// pass lets a group's Services into the next rewrite.
func (p *plane) pass(g group) {
	s := &p.search
	for _, name := range g.names {
		_, passedBefore := s.passed[name]
		switch q := p.quarantined[name]; {
		case s.blocking[name] && s.waiting[name]: // What passed is its last good rules, and not its change.
			delete(s.blocking, name)
			s.hurry(name)
			continue
		case !s.blocking[name]:
			s.passed[name], s.returning = false, true
			if q != nil {
				q.RetryAt = time.Now().Add(quarantine.LastRetry) // The rewrite decides.
			}
		case q == nil && !passedBefore: // It is staged already.
			s.passed[name] = true
		}
		delete(s.waiting, name)
		delete(s.blocking, name)
	}
	// If a Service passes its retry unedited, the cause has gone, and may have been
	// the others' too. One trial of them all replaces the retries that are left.
	unedited := func(name model.Name) bool { return p.quarantined[name] != nil && !p.quarantined[name].Edited }
	if g.retry && slices.ContainsFunc(g.names, unedited) {
		s.groups = slices.DeleteFunc(s.groups, func(other group) bool { return other.retry })
		s.push(slices.DeleteFunc(slices.Collect(maps.Keys(p.quarantined)), func(name model.Name) bool { return slices.Contains(g.names, name) }))
	}
}

// abandonSearch is for a fault that is no Service's. The suspects go back to the
// real writes, whose failures show in the status and the health checks.
func (p *plane) abandonSearch() {
	p.search.groups, p.search.express = nil, nil
	clear(p.search.blocking)
	p.pass(group{names: slices.Collect(maps.Keys(p.search.waiting))})
	p.pace.trialAt = time.Now().Add(quarantine.FirstRetry)
}

// returning gives the Services that have passed their trial to a rewrite.
func (p *plane) returning() (services []dataplane.Service) {
	for name, staged := range p.search.passed {
		if !staged {
			p.search.passed[name] = true
			services = append(services, dataplane.Service{Name: name, Resolved: p.Queue.Current(name)})
		}
	}
	p.search.returning = false
	return services
}
