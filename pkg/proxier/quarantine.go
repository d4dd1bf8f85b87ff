package proxier

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

const (
	firstRetry = 2 * time.Second
	lastRetry  = 2 * time.Minute
)

// quarantine is a Service whose rules the kernel rejects. It keeps its last
// good rules, less the endpoints that leave, so that all others can converge.
type quarantine struct {
	uid                     types.UID
	since, triedAt, retryAt time.Time
	pause                   time.Duration
	cause                   string
	// onParole is set from a trial that passed until the real write's result.
	onParole bool
}

func (q *quarantine) postpone(cause error) {
	q.pause = min(max(2*q.pause, firstRetry), lastRetry)
	q.triedAt, q.cause, q.onParole = time.Now(), cause.Error(), false
	q.retryAt = q.triedAt.Add(wait.Jitter(q.pause, 0.25))
}

// hasten is for a Service that has changed, and may be fine now.
func (q *quarantine) hasten() { q.retryAt = q.triedAt.Add(firstRetry) }

// setAside takes a Service back to its last good rules. If it has none, or those
// are what failed, it tries simpler ones: a Service that works without affinity
// or refuses at once is better than one whose clients time out.
func (f *family) setAside(ctx context.Context, name model.Name, cause error) {
	q, s, rejected := f.quarantined[name], f.staged.services[name], f.rules.Get(name).Current
	good, untested := s.good, false
	switch {
	case q == nil:
		q = &quarantine{uid: rejected.Service.UID, since: time.Now()}
		f.quarantined[name] = q
		klog.FromContext(ctx).Error(cause, "The kernel rejects a Service's rules; it is in quarantine and keeps its last good ones", "service", name.String())
		if adopted := f.adoptedEndpoints(rejected.Service); len(adopted) > 0 {
			good = rules.Even(rejected.Restrict(func(port model.ServicePort, e netip.AddrPort) bool { return model.Contains(adopted[port], e) }))
			untested = true
		}
	case !q.onParole:
		good = rules.Version{}
		klog.FromContext(ctx).Error(cause, "The kernel also rejects a Service's last good rules; trying simpler ones", "service", name.String())
	}
	if !sameService(good.Current, rejected) {
		good, untested = rules.Even(rejected.Simplified()), true
	}
	q.postpone(cause)
	s.rewritten = false
	f.staged.services[name] = s
	f.holdBack(name, good, rejected, untested)
}

// retryQuarantined tries one Service that is due, out of the way of all others.
func (f *family) retryQuarantined(ctx context.Context) {
	for name, q := range f.quarantined {
		if q.onParole || time.Now().Before(q.retryAt) || f.writer.Dirty() {
			continue
		}
		f.proxier.mu.Lock()
		w := work{name, f.proxier.store.Entry(name)}
		f.proxier.mu.Unlock()
		wanted := f.resolve(w)
		switch err := f.try(ctx, wanted); {
		case err == nil:
			q.onParole = true
			f.requeue(name)
		case !errors.Is(err, iptrestore.ErrGaveWay):
			q.postpone(err)
			f.followWithoutAffinity(ctx, name, wanted)
		}
		return
	}
}

func (f *family) try(ctx context.Context, r *model.Resolved) error {
	defer f.lockFree()
	return f.writer.Try(ctx, f.around.options.Standalone(rules.Even(r)))
}

// followWithoutAffinity gives a Service that has to do without its affinity its
// new endpoints, if the kernel takes them. A rollout would otherwise leave it none.
func (f *family) followWithoutAffinity(ctx context.Context, name model.Name, wanted *model.Resolved) {
	current := f.rules.Get(name).Current
	if wanted == nil || wanted.Service.AffinitySeconds == 0 || current != nil && current.Service.AffinitySeconds != 0 {
		return
	}
	simple := wanted.Simplified()
	if simple == nil || reflect.DeepEqual(simple, current) || f.try(ctx, simple) != nil {
		return
	}
	f.rendering.Lock()
	defer f.rendering.Unlock()
	f.stage(name, rules.Even(simple), true)
}

// release ends a quarantine.
func (f *family) release(ctx context.Context, name model.Name) {
	delete(f.quarantined, name)
	f.proxier.metrics.Quarantined.DeleteLabelValues(f.label, name.String())
	f.publishQuarantine()
	klog.FromContext(ctx).Info("A Service is out of quarantine", "service", name.String())
}

func (f *family) publishQuarantine() {
	var list []report.Quarantine
	for _, name := range slices.SortedFunc(maps.Keys(f.quarantined), model.CompareNames) {
		q := f.quarantined[name]
		list = append(list, report.Quarantine{Service: name.String(), Family: f.label, Since: q.since, Error: q.cause})
		f.proxier.metrics.Quarantined.WithLabelValues(f.label, name.String()).Set(1)
	}
	f.share(func(s *shared) { s.quarantined = list })
}
