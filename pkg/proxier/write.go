package proxier

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// staged is what has been rendered and not yet committed.
type staged struct {
	services  map[model.Name]stagedService
	frontends map[rules.Frontend]bool
	full      bool // it covers every Service
	open      bool // a rewrite has begun
	failed    bool // a rewrite has failed, and may have committed any part of itself

	rejected *iptrestore.Error // the kernel's last answer to it
}

type stagedService struct {
	good      rules.Version // what was last committed
	rewritten bool          // it has rules that the kernel has not seen
}

func newStaged() staged {
	return staged{services: map[model.Name]stagedService{}, frontends: map[rules.Frontend]bool{}}
}

func (s *staged) empty() bool { return !s.open && len(s.services) == 0 }

// stage changes a Service's rules. It needs f.rendering.
func (f *family) stage(name model.Name, v rules.Version, rewritten bool) {
	current := f.rules.Get(name)
	if v == current {
		return
	}
	s, again := f.staged.services[name]
	if !again {
		s.good = current
	}
	s.rewritten = (s.rewritten || rewritten) && v.Current != nil
	f.staged.services[name] = s
	f.rules.Set(name, v)
}

// flush hands what was staged to the writer. It needs f.rendering.
func (f *family) flush(ctx context.Context) {
	chains, frontends := f.rules.Flush()
	for _, chain := range chains {
		if texts, wanted := f.rules.Chain(chain); !wanted {
			f.writer.Delete(chain)
		} else if err := f.writer.Set(chain, texts); err != nil {
			klog.FromContext(ctx).Error(err, "Keeping a chain as it is")
		}
	}
	for _, frontend := range frontends {
		f.staged.frontends[frontend] = true
		_, served := f.rules.Winner(frontend)
		f.effects.held.beforeWrite(frontend, served)
	}
}

// withdraw takes out the endpoints that have left by deleting their rules. The
// Services stay queued for the rewrite that evens their spread.
func (f *family) withdraw(ctx context.Context) {
	start := time.Now()
	f.rendering.Lock()
	for _, w := range f.takeFresh() {
		next := f.resolve(w)
		v, result := f.around.options.Withdraw(f.rules.Get(w.name), next)
		f.stage(w.name, v, false)
		f.pace.urgent = f.pace.urgent || result == rules.MustRewrite
		f.pace.needed = f.pace.needed || result != rules.Withdrawn || !sameEndpoints(v.Current, next)
	}
	f.flush(ctx)
	f.rendering.Unlock()
	if f.staged.empty() {
		return
	}
	result, err := f.writer.Apply(ctx, nil)
	f.pace.withdrawAt = time.Now().Add(withdrawRestFactor * result.CPU)
	if f.pace.rebalanceAt.IsZero() {
		f.pace.rebalanceAt = time.Now().Add(rebalanceDelay)
	}
	f.record(ctx, kindWithdraw, result, err)
	if err == nil {
		f.commit(ctx, result, start)
	}
}

func sameEndpoints(a, b *model.Resolved) bool {
	return slices.EqualFunc(a.Ports, b.Ports, func(p, q model.Port) bool { return len(p.Cluster) == len(q.Cluster) && len(p.Local) >= len(q.Local) })
}

// rewrite brings every queued Service up to date, and repairs what has drifted.
func (f *family) rewrite(ctx context.Context) {
	start, urgent := time.Now(), f.pace.urgent
	f.pace = pace{withdrawAt: f.pace.withdrawAt, urgentAt: f.pace.urgentAt}
	f.staged.open = true
	result, err := f.writer.Apply(ctx, func() { f.render(ctx) })
	if result.Restores > 0 {
		f.pace.rewriteAt = time.Now().Add(f.proxier.settings.MinSyncPeriod)
	}
	if urgent {
		f.pace.urgentAt = time.Now().Add(urgentRestFactor * result.CPU)
	}
	f.record(ctx, kindRewrite, result, err)
	f.staged.failed = f.staged.failed || err != nil
	switch {
	case err == nil:
		f.commit(ctx, result, start)
	case iptrestore.CauseOf(err) == iptrestore.CauseRejected:
		f.pace.now = f.isolate(ctx, err)
	}
}

// render runs once the writer has the lock, so it sees the newest state.
func (f *family) render(ctx context.Context) {
	f.lockFree()
	f.rendering.Lock()
	defer f.rendering.Unlock()
	around, list, full := f.takeAll()
	f.around, f.staged.full = around, f.staged.full || full
	first := f.rules == nil
	if first {
		f.rules = rules.New(around.options, around.nodePorts)
	} else {
		f.rules.Configure(around.options, around.nodePorts)
	}
	f.effects.prepare(around)
	for _, w := range list {
		next := f.resolve(w)
		switch q := f.quarantined[w.name]; {
		case q == nil:
		case next == nil, next.Service.UID != q.uid:
			f.release(ctx, w.name)
		case !q.onParole:
			q.hasten()
			f.holdBack(w.name, f.rules.Get(w.name), next, false)
			continue
		}
		f.stage(w.name, rules.Even(next), true)
	}
	f.flush(ctx)
	if first || f.staged.failed {
		f.noteVanished()
	}
}

// noteVanished finds the frontends that were deleted while no proxy ran or writes
// failed. Only the kernel's rules know their endpoints, and their flows are stale.
func (f *family) noteVanished() {
	for frontend, chain := range trace.Frontends(f.writer.Confirmed) {
		if _, served := f.rules.Winner(frontend); !served {
			f.staged.frontends[frontend] = true
			endpoints := slices.Concat(f.effects.vanished[frontend], trace.Endpoints(f.writer.Confirmed, chain))
			slices.SortFunc(endpoints, netip.AddrPort.Compare)
			f.effects.vanished[frontend] = slices.Compact(endpoints)
		}
	}
}

// commit follows a write that left the kernel with all that was staged.
func (f *family) commit(ctx context.Context, result iptrestore.Result, start time.Time) {
	for name, q := range f.quarantined {
		if q.onParole && f.staged.services[name].rewritten {
			f.release(ctx, name)
		}
	}
	f.effects.afterWrite(ctx, f.staged.frontends, f.rules.Winner, f.drift.repairing || f.staged.failed)
	f.reportConflicts(ctx)
	f.publish(ctx, result, start)
	f.staged, f.drift.repairing = newStaged(), false
}

func (f *family) collect(ctx context.Context) {
	result, err := f.writer.Collect(ctx)
	f.record(ctx, kindCollect, result, err)
	if result.Restores > 0 {
		f.littered = time.Time{}
	}
	for _, chain := range result.Pinned {
		klog.FromContext(ctx).Error(nil, "Emptied an unused chain but cannot delete it, because another program's rule jumps to it", "chain", chain.String())
	}
}
