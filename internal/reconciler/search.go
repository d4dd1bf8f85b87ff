package reconciler

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// search finds the Services that made the kernel reject a write. The kernel
// seldom says which rule it dislikes, so the suspects are set aside with their last
// good rules, and tried in ever smaller groups between the writes of all others.
type search struct {
	// rejection is that of the last write, until its suspects are named. rejections
	// counts those since the last commit.
	rejection  error
	rejections int
	// lastNamed is the Service that the kernel named in the rejection before that.
	lastNamed model.Name

	suspects map[model.Name]bool
	groups   []group // a stack
	// priority has the suspects that lose most by waiting, or are most likely
	// innocent. It takes turns with the stack, so that neither starves the other.
	priority         []model.Name
	priorityWentLast bool
	// blocking says that the suspects have no good rules to fall back on, so that
	// no write can pass until the search has ended.
	blocking bool
	// found says that a Service was put in quarantine since the last rejection.
	found bool
	// passed has the Services that have passed a trial since the last commit.
	passed map[model.Name]bool
}

// group is the Services of one trial.
type group struct {
	names []model.Name
	// failure is set once its one Service has failed alone. The trials are then of
	// what it could have in place of its rules, from this fallback on.
	failure  error
	fallback fallback
}

func (s *search) underWay() bool { return len(s.groups)+len(s.priority) > 0 }

func (s *search) blocksWrites() bool { return s.rejection != nil || s.blocking && s.underWay() }

func (s *search) push(g group) {
	for _, name := range g.names {
		s.suspects[name] = true
	}
	if len(g.names) > 0 {
		s.groups = append(s.groups, g)
	}
}

// prioritize makes a Service a suspect that is tried ahead of the others.
func (s *search) prioritize(name model.Name) {
	if !s.suspects[name] || !slices.Contains(s.priority, name) {
		s.suspects[name], s.priority = true, append(s.priority, name)
	}
}

// pop takes the next group, less the Services that are no longer suspects.
func (s *search) pop() (g group) {
	s.priorityWentLast = len(s.priority) > 0 && (!s.priorityWentLast || len(s.groups) == 0)
	if s.priorityWentLast {
		g.names, s.priority = s.priority, nil
	} else {
		g, s.groups = s.groups[len(s.groups)-1], s.groups[:len(s.groups)-1]
	}
	g.names = slices.DeleteFunc(g.names, func(name model.Name) bool { return !s.suspects[name] })
	return g
}

// getsNewKindsOfRules reports whether a Service has changed itself, or gets its
// first endpoints. Other changes bring only rules like those that the kernel has taken.
func getsNewKindsOfRules(old, next *model.Resolved) bool {
	return old == nil || old.Service != next.Service || !hasEndpoints(old) && hasEndpoints(next)
}

func hasEndpoints(r *model.Resolved) bool {
	return slices.ContainsFunc(r.Ports, func(p model.Port) bool { return len(p.Cluster) > 0 })
}

// admit returns the form in which a changed Service goes into the plan.
func (r *Reconciler) admit(ctx context.Context, s Service) *model.Resolved {
	search, q, current := &r.search, r.quarantined[s.Name], r.plan.Service(s.Name)
	if q != nil && (s.Resolved == nil || s.Resolved.Service.UID != q.uid) {
		r.quarantined.release(ctx, s.Name)
		q = nil
	}
	switch {
	case s.Resolved == nil, search.passed[s.Name]:
		delete(search.suspects, s.Name)
		return s.Resolved
	case q != nil:
		q.retrySoon()
	case search.suspects[s.Name], search.underWay() && getsNewKindsOfRules(current, s.Resolved):
		// Rejected Services come in batches, and each would cost a failed write.
		search.prioritize(s.Name)
	default:
		return s.Resolved
	}
	return HeldBack(current, s.Resolved)
}

// tryNext makes one trial, and gives the lock back.
func (r *Reconciler) tryNext(ctx context.Context) {
	s, p, start := &r.search, r.pacer, time.Now()
	var err error
	switch {
	case s.rejection != nil:
		// If the kernel takes no rule at all, the fault is no Service's.
		if r.Plane.Try(ctx, r.plan.Node, nil) == nil {
			r.nameSuspects()
		}
		s.rejection = nil
	case s.underWay():
		err = r.tryGroup(ctx, s.pop())
	default:
		name, _ := r.quarantined.nextDue()
		s.push(group{names: []model.Name{name}})
		err = r.tryGroup(ctx, s.pop())
	}
	p.rest(r.Plane.Unlock())
	p.trialTook, p.trialWentLast = time.Since(start), true
	p.trialAt = time.Now().Add(p.trialTook)
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Gave up the search for a rejected Service", "err", err)
		r.abandonSearch()
	}
	if s.blocking && !s.underWay() { // Changes have waited long enough, unless nobody was found.
		s.blocking, p.resume = false, s.found
	}
}

// nameSuspects follows a rejected write.
func (r *Reconciler) nameSuspects() {
	s := &r.search
	s.rejections, s.found = s.rejections+1, false
	var named model.Name
	if rejection, ok := errors.AsType[*dataplane.Error](s.rejection); ok {
		named = rejection.Service
	}
	q, namedAgain := r.quarantined[named], s.rejections > 1 && named == s.lastNamed
	s.lastNamed = named
	switch {
	case r.setAsideChanges():
		r.pacer.resume = true // The rest goes in alone, or new changes could spoil it again.
	case s.rejections == 1 && r.committed != nil:
		// It may be the work of a flush, which the retry repairs.
	case (s.passed[named] || q != nil) && !namedAgain:
		// So may this, and no trial could tell. The retry reads the kernel first.
	case s.passed[named]: // Its rules are fine anywhere but in their own chain.
		s.blocking = true
		s.push(group{names: []model.Name{named}, failure: s.rejection})
	case q != nil: // So are those that it has in their place.
		s.blocking = true
		s.push(group{names: []model.Name{named}, failure: s.rejection, fallback: min(q.fallback+1, noRules)})
	default:
		s.blocking = true
		s.push(group{names: r.likeliestSuspects(named)})
	}
}

// likeliestSuspects returns the first of these that no trial has cleared yet: the
// Service that the kernel has named, those that have changed, and all. The kernel
// may no longer take rules that it once had.
func (r *Reconciler) likeliestSuspects(named model.Name) []model.Name {
	if r.plan.Service(named) != nil {
		return []model.Name{named}
	}
	var changed, all []model.Name
	for name := range r.plan.Services() {
		all = append(all, name)
		if r.staged.services[name] && !r.search.passed[name] && r.quarantined[name] == nil {
			changed = append(changed, name)
		}
	}
	if len(changed) > 0 {
		return changed
	}
	return all
}

// setAsideChanges takes the Services whose changes may be at fault back to their
// last good rules. It reports whether there were any that could go back.
func (r *Reconciler) setAsideChanges() bool {
	s := &r.search
	if r.staged.repairing || r.committed == nil && len(r.adopted.Endpoints) == 0 {
		return false // The kernel has no rules to go back to.
	}
	var likely, unlikely []model.Name
	for _, name := range slices.SortedFunc(maps.Keys(r.staged.services), model.CompareNames) {
		staged := r.plan.Service(name)
		if staged == nil || s.suspects[name] || s.passed[name] || r.quarantined[name] != nil {
			continue
		}
		switch {
		case reflect.DeepEqual(r.lastGood(staged), staged):
		case r.committed == nil && !hasEndpoints(staged): // Adoption does not show its rules, which may be there.
		case getsNewKindsOfRules(r.inKernel(staged), staged):
			likely = append(likely, name)
		default:
			unlikely = append(unlikely, name)
		}
	}
	if len(likely) == 0 { // Otherwise the next write is the trial of the unlikely ones.
		likely = unlikely
	}
	for _, name := range likely {
		staged := r.plan.Service(name)
		if plan.LosesEndpoints(r.inKernel(staged), staged) {
			s.prioritize(name)
		}
		r.stage(name, r.lastGood(staged))
	}
	s.push(group{names: likely})
	return len(likely) > 0
}

// tryGroup returns an error if the trial failed for a cause that is no Service's.
func (r *Reconciler) tryGroup(ctx context.Context, g group) error {
	s := &r.search
	var wanted []*model.Resolved
	for _, name := range g.names {
		if service := r.Queue.Current(name); service != nil {
			wanted = append(wanted, service)
		} else { // Its deletion is in the queue.
			delete(s.suspects, name)
			r.quarantined.release(ctx, name)
		}
	}
	switch {
	case len(wanted) == 0:
		return nil
	case g.failure != nil:
		return r.tryFallback(ctx, g, wanted[0])
	}
	err := r.Plane.Try(ctx, r.plan.Node, wanted)
	if q := r.quarantined[g.names[0]]; q != nil && err != nil && len(g.names) == 1 {
		q.edited = false
	}
	switch half := len(g.names) / 2; {
	case err == nil:
		r.pass(wanted)
	case dataplane.CauseOf(err) != dataplane.Rejected:
		return err
	case half > 0:
		s.groups = append(s.groups, group{names: g.names[half:]}, group{names: g.names[:half]})
	default:
		s.groups = append(s.groups, group{names: g.names, failure: err})
	}
	return nil
}

// pass lets Services into the next write. Their quarantine ends with its commit.
func (r *Reconciler) pass(services []*model.Resolved) {
	s, causeGone := &r.search, false
	for _, service := range services {
		name := service.Service.Name
		delete(s.suspects, name)
		s.passed[name] = true
		r.stage(name, service)
		if q := r.quarantined[name]; q != nil {
			causeGone, q.edited = causeGone || !q.edited, false
		}
	}
	// If a Service passes unedited, the cause may have been the others' too. One
	// trial of them all then replaces their retries.
	if causeGone && !s.underWay() {
		others := slices.SortedFunc(maps.Keys(r.quarantined), model.CompareNames)
		s.push(group{names: slices.DeleteFunc(others, func(name model.Name) bool { return s.passed[name] })})
	}
}

// abandonSearch is for a fault that is no Service's. The suspects go back to the
// real writes, whose failures show in the status and the health checks.
func (r *Reconciler) abandonSearch() {
	s := &r.search
	for name := range s.suspects {
		if r.quarantined[name] == nil {
			r.stage(name, r.Queue.Current(name))
		}
	}
	s.suspects, s.groups, s.priority = map[model.Name]bool{}, nil, nil
	r.staged.pending, r.pacer.trialAt = true, time.Now().Add(firstRetrial)
}
