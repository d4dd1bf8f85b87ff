package proxier

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
)

const (
	// tick paces the chores that nothing prompts.
	tick = time.Second
	// A withdrawal, and a rewrite that an endpoint's removal forces out of
	// turn, each rest for a multiple of their CPU time before the next.
	withdrawRestFactor = 12
	urgentRestFactor   = 20
	// rebalanceDelay lets the removals of one scale-down arrive before the
	// rewrite that evens the spread, behind which they would have to wait.
	rebalanceDelay = 250 * time.Millisecond
	// collectDelay is how long changes may keep unused chains waiting, on legacy.
	collectDelay = time.Minute
)

// pace holds the earliest times of the next writes. The writer adds its own.
type pace struct {
	withdrawAt, urgentAt, rewriteAt, rebalanceAt time.Time

	needed bool // the queue has more than spreads to even
	urgent bool // an endpoint has left, and a withdrawal could not take it out
	now    bool // the cause of the last failure has been set aside
}

func (f *family) run(ctx context.Context, holder *nodeport.Holder) {
	if !f.awaitOpen(ctx) {
		return
	}
	ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("family", f.label))
	f.effects = newEffects(ctx, f, holder)
	var cleaner sync.WaitGroup
	cleaner.Go(func() { f.effects.flows.Run(ctx) })
	defer cleaner.Wait()
	defer f.effects.healthPorts.Close()

	_ = f.writer.Load(ctx) // While the lists arrive. The first write reports a failure.
	chores, timer := time.NewTicker(tick), time.NewTimer(0)
	defer chores.Stop()
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-f.wake:
		case <-timer.C:
		case <-f.hit:
			f.drift.suspected = true
			f.watch(ctx)
		case <-chores.C:
			f.doChores(ctx)
		}
		if next, more := f.step(ctx); more {
			timer.Reset(time.Until(next))
		}
	}
}

// step makes at most one write, and returns when it could make the next.
func (f *family) step(ctx context.Context) (next time.Time, more bool) {
	f.proxier.mu.Lock()
	complete, queued, fresh, review := f.proxier.store.Complete(), len(f.queue.names) > 0, f.queue.fresh > 0, f.queue.review
	f.proxier.mu.Unlock()
	if !complete || ctx.Err() != nil {
		return next, false
	}
	settled := f.rules != nil && !f.writer.Dirty() && f.staged.empty() && !f.drift.repairing
	var offers []offer
	if fresh && settled && f.proxier.settings.Backend == iptrestore.NFT {
		offers = append(offers, offer{f.pace.withdrawAt, f.withdraw})
	}
	if !settled || queued || review {
		offers = append(offers, offer{f.rewriteTime(settled, fresh || review), f.rewrite})
	}
	if settled && f.writer.HasGarbage() {
		offers = append(offers, offer{f.collectTime(), f.collect})
	}
	if len(offers) == 0 {
		return next, false
	}
	now := time.Now()
	if i := slices.IndexFunc(offers, func(o offer) bool { return !o.at.After(now) }); i >= 0 {
		offers[i].write(ctx)
		return now, true
	}
	return slices.MinFunc(offers, func(a, b offer) int { return a.at.Compare(b.at) }).at, true
}

// offer is a write that the loop could make from some time on.
type offer struct {
	at    time.Time
	write func(context.Context)
}

// retryTime is the end of the writer's backoff, without its rest.
func (f *family) retryTime() time.Time {
	if f.writer.Backoff() == 0 {
		return time.Time{}
	}
	return f.writer.NotBefore()
}

func (f *family) rewriteTime(settled, unexamined bool) time.Time {
	at := f.writer.NotBefore()
	switch {
	case f.pace.now:
		return time.Time{}
	case !settled:
		return at
	case f.pace.urgent && f.pace.urgentAt.Before(at):
		at = later(f.pace.urgentAt, f.retryTime())
	case !f.pace.needed && !unexamined:
		at = later(at, f.pace.rebalanceAt)
	}
	return later(at, f.pace.rewriteAt)
}

// collectTime lets changes go first on legacy, where deleting a chain costs as
// much as any write.
func (f *family) collectTime() time.Time {
	if f.littered.IsZero() {
		f.littered = time.Now()
	}
	if f.proxier.settings.Backend == iptrestore.NFT || time.Since(f.littered) > collectDelay {
		return time.Time{}
	}
	return f.writer.NotBefore()
}

func later(a, b time.Time) time.Time { return slices.MaxFunc([]time.Time{a, b}, time.Time.Compare) }

func (f *family) doChores(ctx context.Context) {
	if addresses, err := host.Addresses(f.name); err != nil {
		klog.FromContext(ctx).V(2).Info("Keeping the addresses last seen", "err", err)
	} else if !slices.Equal(addresses, f.addresses) {
		f.addresses = addresses
		f.proxier.mu.Lock()
		if f.proxier.store.Complete() {
			f.enqueueReview()
		}
		f.proxier.mu.Unlock()
	}
	f.effects.healthPorts.Retry()
	f.watch(ctx)
	f.retryQuarantined(ctx)
}
