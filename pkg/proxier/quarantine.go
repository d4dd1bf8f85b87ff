package proxier

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/report"
	"github.com/sluice/sluice/internal/rules"
	"github.com/sluice/sluice/pkg/iptrestore"
)

const (
	firstRetry = 2 * time.Second
	lastRetry  = 2 * time.Minute
)

// quarantine is a Service whose rules the kernel rejects. It keeps its last
// good rules, less the endpoints that leave, so that all others can converge.
type quarantine struct {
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

// isolate finds the Services that made the kernel reject a write, and sets them
// aside. It reports whether it found any.
func (f *family) isolate(ctx context.Context, rejection error) bool {
	var suspects []model.Name
	for name, s := range f.staged.services {
		if s.rewritten {
			suspects = append(suspects, name)
		}
	}
	if len(suspects) == 0 || f.tryHarmless(ctx) != nil {
		return false
	}
	slices.SortFunc(suspects, model.CompareNames)
	guilty := map[model.Name]error{}
	if err := f.bisect(ctx, suspects, guilty); err != nil {
		klog.FromContext(ctx).V(2).Info("Gave up the search for a rejected Service", "err", err)
	} else if failure, ok := errors.AsType[*iptrestore.Error](rejection); ok && len(guilty) == 0 {
		// The rules are fine anywhere but in their own chain.
		if name, _, ok := f.rules.Owner(failure.Chain); ok && f.staged.services[name].rewritten {
			guilty[name] = rejection
		}
	}
	f.rendering.Lock()
	defer f.rendering.Unlock()
	for name, cause := range guilty {
		f.setAside(ctx, name, cause)
	}
	f.publishQuarantine()
	return len(guilty) > 0
}

// bisect adds to guilty each Service that fails alone while a harmless one passes.
func (f *family) bisect(ctx context.Context, suspects []model.Name, guilty map[model.Name]error) error {
	chains := map[iptrestore.Chain][]string{}
	for _, name := range suspects {
		for chain, texts := range f.around.options.Standalone(f.rules.Get(name)) {
			chains[chain] = append(chains[chain], texts...)
		}
	}
	err := f.writer.Try(ctx, chains)
	if iptrestore.CauseOf(err) != iptrestore.CauseRejected {
		return err
	}
	if half := len(suspects) / 2; half > 0 {
		if err := f.bisect(ctx, suspects[:half], guilty); err != nil {
			return err
		}
		return f.bisect(ctx, suspects[half:], guilty)
	}
	// Once more, so that a failure that comes and goes blames nobody.
	if err := f.tryHarmless(ctx); err != nil {
		return err
	}
	if err = f.writer.Try(ctx, chains); iptrestore.CauseOf(err) != iptrestore.CauseRejected {
		return err
	}
	guilty[suspects[0]] = err
	return nil
}

// tryHarmless fails if the fault is not in any Service's rules.
func (f *family) tryHarmless(ctx context.Context) error {
	return f.writer.Try(ctx, map[iptrestore.Chain][]string{
		{Table: rules.NAT, Name: rules.Services}:    {"-p tcp -j DNAT --to-destination :1"},
		{Table: rules.Filter, Name: rules.Services}: {"-p tcp -j REJECT --reject-with tcp-reset"},
	})
}

func (f *family) setAside(ctx context.Context, name model.Name, cause error) {
	q, good, wanted := f.quarantined[name], f.staged.services[name].good, f.rules.Get(name).Current
	switch {
	case q == nil:
		q = &quarantine{since: time.Now()}
		f.quarantined[name] = q
		klog.FromContext(ctx).Error(cause, "The kernel rejects a Service's rules; it is in quarantine and keeps its last good ones", "service", name.String())
		if adopted := f.adoptedEndpoints(wanted.Service); len(adopted) > 0 {
			good = rules.Even(wanted.Restrict(func(port model.ServicePort, e netip.AddrPort) bool { return model.Contains(adopted[port], e) }))
		}
	case !q.onParole:
		good = rules.Version{}
		klog.FromContext(ctx).Error(cause, "The kernel also rejects a Service's last good rules; it now has none", "service", name.String())
	}
	q.postpone(cause)
	s := f.staged.services[name]
	s.rewritten = false
	f.staged.services[name] = s
	f.holdBack(name, good, wanted)
}

// holdBack gives a quarantined Service the rules of good, less the endpoints
// that wanted lacks. It prefers deleting rules, which the kernel cannot reject.
func (f *family) holdBack(name model.Name, good rules.Version, wanted *model.Resolved) {
	if good.Current == nil || good.Current.Service.UID != wanted.Service.UID {
		f.stage(name, rules.Version{}, false)
		return
	}
	kept := good.Current.Restrict(func(port model.ServicePort, e netip.AddrPort) bool {
		p := wanted.Port(port)
		return p != nil && (model.Contains(p.Cluster, e) || model.Contains(p.Local, e))
	})
	v, result := f.around.options.Withdraw(good, kept)
	if result == rules.MustRewrite {
		v = rules.Even(kept)
	}
	// Before the first commit, no Version is known to be in the kernel.
	f.stage(name, v, result == rules.MustRewrite || !f.shared.synced)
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
		if err := f.writer.Try(ctx, f.around.options.Standalone(rules.Even(f.resolve(w)))); err != nil {
			q.postpone(err)
		} else {
			q.onParole = true
			f.requeue(name)
		}
		return
	}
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
