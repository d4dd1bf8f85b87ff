package proxier

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// firstCountLimit bounds the first write's wait for the counts.
	firstCountLimit = 2 * time.Second
	// busyPause is the time until a busy Service is looked at again, in case its traffic has stopped.
	busyPause = 200 * time.Millisecond
	// recountPause follows a failure to count.
	recountPause = 10 * time.Second
)

// balancer is a family's least-connection. While some Service has that, it counts the
// node's connections, and asks for new weights where those in the kernel no longer fit.
type balancer struct {
	family *family
	loads  conntrack.Loads
	wake   chan struct{}

	// awaited holds the first write back, so that it knows the connections from before a restart.
	awaited atomic.Bool

	mu       sync.Mutex
	services map[model.Name]bool // those with least-connection
	early    bool                // count, although nothing is committed yet
	// What is to be looked at.
	written      map[model.Name]bool
	destinations []conntrack.Frontend
	all          bool
	failure      error // why there are no counts
}

func newBalancer(f *family) *balancer {
	return &balancer{
		family: f, wake: make(chan struct{}, 1), services: map[model.Name]bool{}, written: map[model.Name]bool{},
	}
}

func (b *balancer) tell(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
	wakeup.Send(b.wake)
}

// listed starts counting before the first write, if any of the first objects needs that.
func (b *balancer) listed(c *cluster) {
	for name := range c.Names() {
		service := c.Entry(name).Service
		if !service.InFamily(b.family.name) {
			continue
		}
		scheduler, _ := b.family.proxier.settings.planner.Scheduling.Choose(service.Scheduler)
		if scheduler == model.LeastConnection {
			b.awaited.Store(true)
			b.tell(func() { b.early = true })
			return
		}
	}
}

// releaseFirstWrite follows a count, a failure to count, or firstCountLimit.
func (b *balancer) releaseFirstWrite() {
	if b.awaited.CompareAndSwap(true, false) {
		wakeup.Send(b.family.queue.wake)
	}
}

// committed follows a write. Connections may have come during it, so its Services are looked at again.
func (b *balancer) committed(result reconciler.Result) {
	if result.Kind == reconciler.Reweigh {
		b.loads.SetPace(result.Pause)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	counting := b.early || len(b.services) > 0
	for name := range result.Commit.Services {
		if r := result.Commit.Plan.Service(name); r != nil && r.Scheduler == model.LeastConnection {
			b.services[name], b.written[name] = true, true
		} else {
			delete(b.services, name)
		}
	}
	b.early = false
	if counting || len(b.services) > 0 {
		wakeup.Send(b.wake)
	}
}

// run works until ctx ends.
func (b *balancer) run(ctx context.Context) {
	var stop func()
	var busy []model.Name
	var again <-chan time.Time
	reviews := budget.Budget{Share: 0.03, Burst: time.Second}
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-b.wake:
		case <-again:
		}
		b.mu.Lock()
		wanted := ctx.Err() == nil && (b.early || len(b.services) > 0)
		b.mu.Unlock()
		if wanted && stop == nil {
			stop = b.startCounting(ctx)
		} else if !wanted && stop != nil {
			stop()
			stop = nil
		}
		cost := cputime.Of(func() { busy = b.review(busy) })
		again = nil
		if len(busy) > 0 {
			again = time.After(busyPause)
		}
		budget.Sleep(ctx, time.Until(reviews.Spend(cost)))
	}
	if stop != nil {
		stop()
	}
}

func (b *balancer) startCounting(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var counter sync.WaitGroup
	counter.Go(func() {
		defer time.AfterFunc(firstCountLimit, b.releaseFirstWrite).Stop()
		for ctx.Err() == nil {
			err := b.loads.Count(ctx, b.family.name, func(destinations []conntrack.Frontend, all bool) {
				b.tell(func() {
					b.destinations, b.all, b.failure = append(b.destinations, destinations...), b.all || all, nil
				})
				b.releaseFirstWrite()
			})
			if ctx.Err() != nil {
				break
			}
			if b.degraded() == nil {
				klog.FromContext(ctx).Error(err, "Cannot count connections, so least-connection picks at random")
			}
			b.tell(func() { b.all, b.failure = true, err })
			b.releaseFirstWrite()
			budget.Sleep(ctx, recountPause)
		}
		b.tell(func() { b.failure = nil })
	})
	return func() {
		cancel()
		counter.Wait()
	}
}

func (b *balancer) degraded() []report.Degradation {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.failure == nil {
		return nil
	}
	return []report.Degradation{{
		Family: string(b.family.name), Feature: "count of connections",
		Consequence: "least-connection picks at random: " + b.failure.Error(),
	}}
}

// review compares the weights in the kernel with the load, where either has changed,
// and for the Services that were busy. It returns those that are.
func (b *balancer) review(wereBusy []model.Name) (busy []model.Name) {
	b.mu.Lock()
	names, destinations, all := b.written, b.destinations, b.all
	b.written, b.destinations, b.all = map[model.Name]bool{}, nil, false
	b.mu.Unlock()
	commit := b.family.state().commit
	if commit == nil {
		return nil
	}
	due := map[*model.Resolved]bool{}
	for _, name := range slices.AppendSeq(wereBusy, maps.Keys(names)) {
		due[commit.Plan.Service(name)] = true
	}
	for _, d := range destinations {
		due[serviceAt(commit.Plan, d)] = true
	}
	if all {
		for _, r := range commit.Plan.Services() {
			due[r] = true
		}
	}
	for r := range due {
		if r == nil || r.Scheduler != model.LeastConnection || heldBack(commit, r.Service.Name) {
			continue
		}
		imbalance, isBusy := r.Imbalance(b.family.observed(r))
		if isBusy {
			busy = append(busy, r.Service.Name)
		}
		b.family.weights.edit(r.Service.Name, func(n *need) { n.imbalance = imbalance })
	}
	return busy
}

// serviceAt returns the Service that has a destination as a frontend or as a NodePort, or nil.
func serviceAt(p *plan.Plan, d conntrack.Frontend) *model.Resolved {
	f := plan.Frontend{Addr: d.Addr, Port: d.Port, Protocol: model.Protocol(d.Protocol)}
	claim, found := p.Winner(f)
	if !found {
		f.Addr = netip.Addr{}
		claim, _ = p.Winner(f)
	}
	return claim.Resolved
}

// heldBack reports whether a Service would keep its old rules, whatever its weights.
func heldBack(c *reconciler.Commit, name model.Name) bool {
	return slices.Contains(c.SetAside, name) ||
		slices.ContainsFunc(c.Quarantined, func(q report.Quarantine) bool { return q.Service == name.String() })
}
