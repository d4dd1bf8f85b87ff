package reconciler

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// The least and the most time between two trials of a Service in quarantine.
const (
	firstRetrial = 2 * time.Second
	lastRetrial  = 2 * time.Minute
)

// fallback is what a Service has in place of the rules that the kernel rejects.
// It gets the first that the kernel takes: a Service that works without affinity
// or refuses at once is better than one whose clients time out.
type fallback uint8

const (
	lastGoodRules   fallback = iota // unless they lack the affinity that it wants
	withoutAffinity                 // but with its current endpoints, or a rollout would leave it none
	anyLastGoodRules
	withoutEndpoints
	noRules
)

// quarantine is the record of a Service whose rules the kernel rejects.
type quarantine struct {
	uid            types.UID
	since, triedAt time.Time
	retrial        budget.Backoff
	cause          string
	fallback       fallback
	// edited says that the Service has changed since its last trial.
	edited bool
}

// retrySoon is for a Service that has changed, and may be fine now.
func (q *quarantine) retrySoon() { q.retrial.Until, q.edited = q.triedAt.Add(firstRetrial), true }

type quarantines map[model.Name]*quarantine

// nextDue returns the Service whose trial is due first, and zero if there is none.
func (qs quarantines) nextDue() (name model.Name, at time.Time) {
	for other, q := range qs {
		if at.IsZero() || q.retrial.Until.Before(at) {
			name, at = other, q.retrial.Until
		}
	}
	return name, at
}

// release ends a Service's quarantine, if it is in one.
func (qs quarantines) release(ctx context.Context, name model.Name) {
	if qs[name] != nil {
		delete(qs, name)
		klog.FromContext(ctx).Info("A Service is out of quarantine", "service", name.String())
	}
}

// list describes the quarantines, sorted by Service.
func (qs quarantines) list(family ipfamily.Family) (list []report.Quarantine) {
	for _, name := range slices.SortedFunc(maps.Keys(qs), model.CompareNames) {
		q := qs[name]
		list = append(list, report.Quarantine{
			Service: name.String(), UID: string(q.uid), Family: string(family), Since: q.since, Error: q.cause,
		})
	}
	return list
}

// inKernel returns what was last committed or adopted of a Service, or nil.
func (r *Reconciler) inKernel(wanted *model.Resolved) *model.Resolved {
	if r.committed == nil {
		return r.adopted.Served(wanted)
	}
	return r.committed.Service(wanted.Service.Name)
}

// lastGood is inKernel, less what the Service has given up.
func (r *Reconciler) lastGood(wanted *model.Resolved) *model.Resolved {
	return HeldBack(r.inKernel(wanted), wanted)
}

// fallbackFor returns nil if a fallback does not apply to the Service.
func (r *Reconciler) fallbackFor(f fallback, wanted *model.Resolved) *model.Resolved {
	hasAffinity := func(s *model.Resolved) bool { return s.Service.AffinitySeconds > 0 }
	switch f {
	case lastGoodRules, anyLastGoodRules:
		good := r.lastGood(wanted)
		lacksAffinity := good != nil && hasAffinity(wanted) && !hasAffinity(good)
		if lacksAffinity == (f == anyLastGoodRules) {
			return good
		}
	case withoutAffinity:
		if hasAffinity(wanted) {
			return wanted.WithoutAffinity()
		}
	case withoutEndpoints:
		return wanted.WithoutAffinity().WithoutEndpoints()
	}
	return nil
}

// tryFallback tries the next fallback of a Service that has failed alone. That the
// kernel takes one also shows that the fault is the Service's, and not the node's.
func (r *Reconciler) tryFallback(ctx context.Context, g group, wanted *model.Resolved) error {
	var service *model.Resolved
	for ; g.fallback < noRules; g.fallback++ {
		service = r.fallbackFor(g.fallback, wanted)
		if service != nil {
			break
		}
	}
	s, name := &r.search, wanted.Service.Name
	unchanged := r.quarantined[name] != nil && !s.blocking && reflect.DeepEqual(service, r.plan.Service(name))
	if !unchanged {
		var services []*model.Resolved
		if service != nil {
			services = append(services, service)
		}
		switch err := r.Plane.Try(ctx, r.plan.Node, services); {
		case err == nil:
			r.stage(name, service)
		case dataplane.CauseOf(err) != dataplane.Rejected, g.fallback == noRules:
			return err
		default:
			g.fallback++
			s.groups = append(s.groups, g)
			return nil
		}
	}
	delete(s.suspects, name)
	delete(s.passed, name)
	s.found = true
	r.quarantine(ctx, g, wanted)
	return nil
}

// quarantine starts or prolongs a quarantine.
func (r *Reconciler) quarantine(ctx context.Context, g group, wanted *model.Resolved) {
	name, now := wanted.Service.Name, time.Now()
	logger, q := klog.FromContext(ctx).WithValues("service", name.String()), r.quarantined[name]
	switch {
	case q == nil:
		q = &quarantine{uid: wanted.Service.UID, since: now}
		q.retrial.First, q.retrial.Last = firstRetrial, lastRetrial
		r.quarantined[name] = q
		logger.Error(g.failure,
			"The kernel rejects a Service's rules; it is in quarantine and keeps its last good ones")
	case g.fallback > q.fallback:
		logger.Error(g.failure, "The kernel also rejects a Service's last good rules; it gets simpler ones")
	}
	q.retrial.Fail()
	q.triedAt, q.cause, q.fallback = now, g.failure.Error(), g.fallback
	if q.edited { // While its fallbacks were tried.
		q.retrySoon()
	}
}
