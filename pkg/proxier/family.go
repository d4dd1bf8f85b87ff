package proxier

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/effects"
	"github.com/sluice/sluice/internal/effects/failover"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/nodeport"
)

// tick paces the chores that nothing prompts.
const tick = time.Second

// family is the proxy for one IP family. Its loop alone writes rules; all other
// goroutines read the state that the loop publishes.
type family struct {
	proxier   *Proxier
	name      ipfamily.Family
	queue     *queue
	weights   *weightQueue
	balancer  *balancer
	firewall  *effects.Firewall // nil if the data plane has all the rules
	failover  *failover.Monitor // nil if that is off
	hit       chan struct{}     // traffic reached a held port
	published atomic.Pointer[state]
	serving   atomic.Bool // the first lists are committed, and their ports are open

	// Probes start once the kernel's rules are adopted and the lists are complete.
	adopted *dataplane.Adopted // only until then
	probing bool

	// The rest belongs to the loop.
	plane   dataplane.Plane // nil until open
	effects *effects.Effects
	metrics *metrics.Writes
	logger  klog.Logger
}

func newFamily(p *Proxier, name ipfamily.Family) *family {
	f := &family{proxier: p, name: name, failover: p.newFailover(name), hit: make(chan struct{}, 1)}
	f.queue = newQueue(f)
	f.weights, f.balancer = &weightQueue{family: f, needs: map[model.Name]need{}}, newBalancer(f)
	f.published.Store(&state{})
	return f
}

// primary reports whether the proxy is of no use without this family.
func (f *family) primary() bool { return f.name == ipfamily.Of(f.proxier.settings.BindAddress) }

// open finds out what the kernel can do in this family.
func (f *family) open(ctx context.Context) error {
	p := f.proxier
	if f.name == ipfamily.IPv6 {
		if err := host.CheckIPv6(); err != nil {
			return err
		}
	}
	addresses, err := host.Addresses(f.name)
	if err != nil {
		return err
	}
	plane, err := p.driver.Open(f.logging(ctx), p.settings.planner.Policy(f.name))
	if err != nil {
		return err
	}
	f.plane, f.metrics = plane, p.metrics.ForFamily(f.name, p.driver.Name() == planes.NFTables)
	f.queue.setAddresses(addresses, ipvs.Present())
	f.queue.restartClock()
	f.publish(func(s *state) { s.unavailable, s.features = "", plane.Features() })
	return nil
}

func (f *family) logging(ctx context.Context) context.Context {
	return klog.NewContext(ctx, klog.FromContext(ctx).WithValues("family", f.name))
}

// awaitOpen retries open, since a module may be loaded or IPv6 enabled later.
// Until then the family counts as one that the node does not have.
func (f *family) awaitOpen(ctx context.Context) error {
	backoff := wait.Backoff{Duration: time.Second, Factor: 2, Cap: 5 * time.Minute, Steps: math.MaxInt}
	return backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		if f.plane != nil {
			return true, nil
		}
		err := f.open(ctx)
		if err != nil && err.Error() != f.state().unavailable && ctx.Err() == nil {
			klog.FromContext(ctx).Info("Not serving this IP family", "family", f.name, "reason", err.Error())
			f.publish(func(s *state) { s.unavailable = err.Error() })
		}
		return err == nil, nil
	})
}

// run serves the family until ctx ends.
func (f *family) run(ctx context.Context, holder *nodeport.Holder) {
	if f.awaitOpen(ctx) != nil {
		return
	}
	defer f.plane.Close()
	ctx, p := f.logging(ctx), f.proxier
	f.effects = effects.New(ctx, effects.Config{
		Family: f.name, Holder: holder, ProxyHealthy: func() bool { return p.Health().Healthy() },
		Behavior: p.settings.planner.Policy(f.name).Behavior, Firewall: f.firewall, Failover: f.failover,
		OnListenError: p.healthPortFailed, OnConntrackPass: f.metrics.ConntrackPass,
		OnServing: func() { f.serving.Store(true) },
	})
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(func() { f.effects.Run(ctx) })
	workers.Go(func() { f.runFailover(ctx) })
	workers.Go(func() { f.followAddresses(ctx) })
	workers.Go(func() { f.balancer.run(ctx) })
	f.queue.restartClock() // A wait for another proxy made nothing late.
	f.leaveIPVS(ctx)
	f.logger = klog.FromContext(ctx)
	reconciler.New(reconciler.Config{
		Queue: f.queue, Weights: f.weights, Plane: f.plane, Observer: f, Hits: f.hit,
		SyncPeriod: p.settings.SyncPeriod, MinSyncPeriod: p.settings.MinSyncPeriod,
	}).Run(ctx)
}
