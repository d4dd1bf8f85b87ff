// Package proxier is Sluice's sync loop: it takes Services, EndpointSlices and
// the Node, and keeps a node's rules, held ports and conntrack entries in line
// with them. It reads no flags and watches no API server, so a program can embed
// it with a source of its own.
//
// Apply only notes what changed. Each IP family has one goroutine that writes to
// the kernel, so a family that fails does not hold up the other. Status, Health
// and Explain read published snapshots, and hold up no write.
package proxier

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/dataplane/takeover"
	"github.com/sluice/sluice/internal/effects"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/cow"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

// Proxier serves Services on one node. Its methods are safe for concurrent use.
type Proxier struct {
	settings *settings
	started  time.Time
	driver   dataplane.Driver
	takeover *takeover.Takeover
	logger   klog.Logger
	metrics  *metrics.Metrics
	health   *liveness.Store
	probes   *probe.Prober
	hits     effects.Hits
	warmups  *warmups
	families []*family // in the order of ipfamily.All
	nodeNews chan struct{}

	applying  sync.Mutex // guards the next three, and each family's probing
	store     *model.Store
	hostPorts *model.HostPorts
	fallbacks fallbacks

	cluster atomic.Pointer[cluster]
	holder  atomic.Pointer[nodeport.Holder] // nil until Run
}

// cluster is the objects after one Update. It never changes.
type cluster struct {
	model.Snapshot
	lastNode  *model.Node // outlives the Node: its deletion should not change any rule
	fallbacks fallbacks
}

// New checks the Config and the kernel. It changes no rule.
func New(ctx context.Context, config Config) (*Proxier, error) {
	s, err := newSettings(config)
	if err != nil {
		return nil, err
	}
	p := &Proxier{
		settings: s, started: time.Now(), logger: klog.FromContext(ctx), metrics: metrics.New(s.Registry),
		store: model.NewStore(), hostPorts: model.NewHostPorts(s.ClusterCIDRs), nodeNews: make(chan struct{}, 1),
		fallbacks: cow.New[model.Name, []report.SchedulerFallback](model.CompareNames), warmups: newWarmups(),
	}
	p.cluster.Store(&cluster{Snapshot: p.store.Copy(), fallbacks: p.fallbacks.Snapshot()})
	p.health = liveness.NewStore(p.healthChanged)
	p.probes = probe.New(probe.Config{
		Interval: s.ProbeInterval, Limit: s.ProbeLimit, Health: p.health, OnSilent: p.silentToProbes,
	})
	for _, name := range ipfamily.All() {
		p.families = append(p.families, newFamily(p, name))
	}
	if err := p.chooseDataplane(ctx); err != nil {
		return nil, err
	}
	p.takeover = p.newTakeover(p.addFirewalls())
	p.metrics.EndpointChanges.WithLabelValues()
	p.metrics.ServiceChanges.WithLabelValues()
	p.metrics.Scrape(p.scrape)
	return p, nil
}

// chooseDataplane takes the first that can serve the primary family.
func (p *Proxier) chooseDataplane(ctx context.Context) error {
	s, primary := p.settings, p.family(ipfamily.Of(p.settings.BindAddress))
	if err := planes.Choose(ctx, s.choice(), func(driver dataplane.Driver) error {
		p.driver = driver
		if err := primary.open(ctx); err != nil {
			return fmt.Errorf("%s on the %s backend: %w", primary.name, driver.Backend(), err)
		}
		return nil
	}); err != nil {
		return err
	}
	scheduler := s.planner.Scheduling.Default
	p.logger.Info("Chose the data plane", "mode", s.planner.Mode, "dataplane", p.driver.Name(),
		"scheduler", scheduler.String())
	return nil
}

// Run serves until ctx ends, and leaves the rules in the kernel. It writes
// nothing until Services and EndpointSlices have each been replaced once and
// the Node has been set. It can be called only once.
func (p *Proxier) Run(ctx context.Context) error {
	holder, err := nodeport.New(ctx, nodeport.Config{
		Mode: p.settings.NodePortHold, Never: p.settings.NeverHold,
		OnHit: func(port nodeport.Port, count int) {
			p.hits.Add(port, count)
			wakeup.Send(p.family(ipfamily.Of(port.Addr.Addr())).hit)
		},
	})
	if err != nil {
		return err
	}
	defer holder.Close()
	p.applying.Lock()
	p.holder.Store(holder)
	effects.ExemptHostPorts(holder, p.hostPorts.Needed())
	p.applying.Unlock()

	var workers sync.WaitGroup
	workers.Go(func() { p.probes.Run(ctx) })
	workers.Go(func() { p.reportUnprobeable(ctx) })
	workers.Go(func() { p.survey(ctx) })
	workers.Go(func() { p.warmups.run(ctx, p.families) })
	p.takeover.Run(ctx, func() {
		var loops sync.WaitGroup
		for _, f := range p.families {
			loops.Go(func() { f.run(ctx, holder) })
		}
		loops.Wait()
	})
	workers.Wait()
	return nil
}

// Apply takes in an Update without waiting for the kernel. It may be called
// before Run.
func (p *Proxier) Apply(u *Update) {
	p.applying.Lock()
	defer p.applying.Unlock()
	changes, nodeChanged := p.store.Apply(u.model())
	if ports, holder := p.hostPorts.Follow(p.store, changes), p.holder.Load(); holder != nil {
		effects.ExemptHostPorts(holder, ports)
	}
	p.followSchedulers(changes)
	p.warmups.follow(p.store.Snapshot, changes, p.cluster.Load().Complete())
	c := &cluster{p.store.Copy(), p.store.Node().After(p.cluster.Load().lastNode), p.fallbacks.Snapshot()}
	p.cluster.Store(c)
	if nodeChanged {
		wakeup.Send(p.nodeNews)
	}
	sliceChanges := 0
	for _, change := range changes {
		if change.Endpoints {
			sliceChanges++
		}
	}
	p.metrics.EndpointChanges.WithLabelValues().Add(float64(sliceChanges))
	p.metrics.ServiceChanges.WithLabelValues().Add(float64(len(changes) - sliceChanges))
	if c.Complete() {
		for _, f := range p.families {
			// Endpoints are out before the first write, and come back only once they have left the objects.
			f.followProbes(c, nil)
			f.queue.add(c, changes, nodeChanged)
			f.followProbes(c, changes)
		}
	}
}

func (p *Proxier) family(name ipfamily.Family) *family {
	return p.families[slices.Index(ipfamily.All(), name)]
}

func (p *Proxier) healthPortFailed(service model.Name, port uint16, err error) {
	if recorder := p.settings.Recorder; recorder != nil {
		regarding := &corev1.ObjectReference{
			APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name,
		}
		recorder.Eventf(regarding, nil, corev1.EventTypeWarning, "FailedToStartServiceHealthcheck", "Listen",
			"node %s failed to start the health check of %s on port %d: %v", p.settings.NodeName, service, port, err)
	}
}
