// Package effects is all that follows the rules on a node: held NodePorts,
// health-check ports, local routes, conntrack entries, probes and failover. It works from committed
// plans, on goroutines of its own, so that a slow socket call cannot stall the writes.
package effects

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/effects/failover"
	"github.com/sluice/sluice/internal/effects/healthport"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/nodeport"
)

// Config configures one IP family's Effects.
type Config struct {
	Family   ipfamily.Family
	Behavior plan.Behavior
	Holder   *nodeport.Holder
	// Firewall is nil if the data plane has all the rules.
	Firewall *Firewall
	// Failover is nil if that is off.
	Failover *failover.Monitor
	// ProxyHealthy is what health-check ports say of the proxy itself.
	ProxyHealthy func() bool
	// OnListenError is told when a health-check port cannot be bound.
	OnListenError func(service model.Name, port uint16, err error)
	// OnConntrackPass is told of each pass over the conntrack table.
	OnConntrackPass func(deleted int, took time.Duration, err error)
	// OnServing is called when the effects of a commit that set no Service aside are in place.
	OnServing func()
}

// Effects follows one IP family's rules. Its methods leave work for Run,
// which does it in order.
type Effects struct {
	mu   sync.Mutex
	work []func(context.Context)
	wake chan struct{}

	// The rest belongs to Run.
	config      Config
	held        heldPorts
	local       localAddresses
	healthPorts *healthport.Ports
	flows       *conntrack.Cleaner
	last        *plan.Plan // of the last commit; nil before the first
}

// New returns Effects that do nothing until Run.
func New(ctx context.Context, config Config) *Effects {
	network := "tcp4"
	if config.Family == ipfamily.IPv6 {
		network = "tcp6"
	}
	return &Effects{
		wake: make(chan struct{}, 1), config: config, local: localAddresses{family: config.Family},
		held: heldPorts{holder: config.Holder, frontends: map[plan.Frontend]bool{}},
		healthPorts: healthport.NewPorts(ctx, healthport.PortsConfig{
			Network: network, ProxyHealthy: config.ProxyHealthy, OnListenError: config.OnListenError,
		}),
		flows: conntrack.New(ctx, conntrack.Config{Family: config.Family, OnPass: config.OnConntrackPass}),
	}
}

// Run works until ctx ends.
func (e *Effects) Run(ctx context.Context) {
	// The cleaner's last pass must see the last commit.
	cleaning, stopCleaning := context.WithCancel(context.WithoutCancel(ctx))
	var cleaner sync.WaitGroup
	cleaner.Go(func() { e.flows.Run(cleaning) })
	defer cleaner.Wait()
	defer stopCleaning()
	defer e.healthPorts.Close()
	defer e.local.close()
	if firewall := e.config.Firewall; firewall != nil {
		var keeper sync.WaitGroup
		keeper.Go(func() { firewall.run(ctx) })
		defer keeper.Wait()
	}

	retries := time.NewTicker(time.Second)
	defer retries.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-e.wake:
		case <-retries.C:
			e.healthPorts.Retry()
			if e.config.Behavior.MakesAddressesLocal() {
				e.local.maintain(ctx)
			}
		}
		e.mu.Lock()
		work := e.work
		e.work = nil
		e.mu.Unlock()
		for _, do := range work {
			do(ctx)
		}
	}
}

func (e *Effects) later(do func(context.Context)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.work = append(e.work, do)
	wakeup.Send(e.wake)
}

// Leaving stops listening on the ports whose rules are about to go, takes their
// local routes away, and then closes the channel, which is nil if there are none.
// If the write came first, clients would be accepted and reset where they should be refused.
func (e *Effects) Leaving(frontends []plan.Frontend) <-chan struct{} {
	local := e.config.Behavior.MakesAddressesLocal() && len(frontends) > 0
	if !local && !slices.ContainsFunc(frontends, holdable) {
		return nil
	}
	paused := make(chan struct{})
	e.later(func(context.Context) {
		e.held.pause(frontends)
		if local && e.last != nil {
			e.local.leave(e.last, frontends)
		}
		close(paused)
	})
	return paused
}

// RulesLost stops listening on all held ports until the next commit.
func (e *Effects) RulesLost() { e.later(func(context.Context) { e.held.pauseAll() }) }

// RescanFlows deletes the stale flows that other rules than the proxy's have made.
func (e *Effects) RescanFlows() {
	e.later(func(context.Context) {
		e.flows.Rescan()
		e.flows.Commit()
	})
}

// Writing announces a write. Call over when it has ended, after Committed if it commits.
func (e *Effects) Writing() (over func()) {
	recorded := e.flows.Writing()
	return func() { e.later(func(context.Context) { recorded() }) }
}

// Committed follows a write.
func (e *Effects) Committed(c *reconciler.Commit) {
	e.later(func(ctx context.Context) { e.follow(ctx, c) })
}

func (e *Effects) follow(ctx context.Context, c *reconciler.Commit) {
	// Not before the first commit, which has the rule that guards it.
	if e.last == nil && c.Plan.Node.LocalhostNodePorts {
		if err := sysctl.Host.Set(sysctl.RouteLocalnet, 1); err != nil {
			klog.FromContext(ctx).Error(err, "NodePorts will not work on localhost")
		}
	}
	e.routeAddresses(ctx, c)
	e.cleanFlows(c)
	if e.config.Failover != nil && e.config.Failover.Follow(c) {
		e.flows.Urgent()
	}
	e.serveHealthChecks(c)
	e.held.follow(c.Plan, c.Touched)
	if firewall := e.config.Firewall; firewall != nil && e.last == nil {
		firewall.Replace(c.Plan)
	} else if firewall != nil {
		firewall.follow(c.Plan, c.Services)
	}
	e.last = c.Plan
	if len(c.SetAside) == 0 {
		e.config.OnServing()
	}
}

func (e *Effects) routeAddresses(ctx context.Context, c *reconciler.Commit) {
	if e.config.Behavior.MakesAddressesLocal() {
		e.local.follow(ctx, c.Plan, c.Touched)
	} else if e.last == nil {
		if err := localroute.EndLease(e.config.Family); err != nil {
			klog.FromContext(ctx).Error(err,
				"The addresses that the ipvs mode made local stay so until their lease ends")
		}
	}
}

func (e *Effects) cleanFlows(c *reconciler.Commit) {
	e.flows.SetNodePortAddresses(c.Plan.Node.NodePortList())
	if c.Plan.Node.NodePorts.All {
		e.flows.SetLocal(host.IsLocal)
	} else {
		e.flows.SetLocal(nil)
	}
	for _, f := range c.Touched {
		flow := conntrack.Frontend{Protocol: uint8(f.Protocol), Addr: f.Addr, Port: f.Port}
		switch claim, served := c.Plan.Winner(f); {
		case f.HealthCheck:
		case served:
			e.flows.Set(flow, claim.Port.Serving)
		default:
			e.flows.Remove(flow, c.Vanished[f])
		}
	}
	if c.Rescan {
		e.flows.Rescan()
	}
	e.flows.Commit()
}

func (e *Effects) serveHealthChecks(c *reconciler.Commit) {
	addresses := c.Plan.Node.NodePorts.Only
	if c.Plan.Node.NodePorts.All || c.Plan.Node.NodePorts.Unrestricted {
		addresses = []netip.Addr{e.config.Family.Unspecified()}
	}
	e.healthPorts.SetAddresses(addresses)
	for _, f := range c.Touched {
		if !f.HealthCheck {
			continue
		}
		if claim, served := c.Plan.Winner(f); served {
			e.healthPorts.Set(claim.Service.Name, f.Port, claim.LocalReady)
		} else {
			e.healthPorts.Delete(f.Port)
		}
	}
}
