// Package proxier is Sluice's sync loop: it takes Services, EndpointSlices and
// the Node, and keeps a node's iptables rules, held ports and conntrack entries
// in line with them. It reads no flags and watches no API server, so a program
// can embed it with a source of its own.
//
// Apply only notes what changed. Each IP family has one goroutine that writes to
// the kernel, so a family that fails does not hold up the other.
package proxier

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

// Update is a set of changes that take effect together. Fill it with its
// methods SetService, DeleteService, SetEndpointSlice, DeleteEndpointSlice and
// SetNode; ReplaceServices and ReplaceEndpointSlices mark it as a complete list.
type Update = model.Update

// Proxier serves Services on one node. Its methods are safe for concurrent use.
type Proxier struct {
	settings *settings
	started  time.Time
	metrics  *metrics.Metrics
	lock     *iptrestore.Lock
	prober   *probe.Prober
	families []*family

	// mu guards the fields below and each family's shared part. It is never
	// held across a system call.
	mu        sync.Mutex
	store     *model.Store
	lastNode  *model.Node // outlives the Node: its deletion should not change any rule
	nodeNews  chan struct{}
	holder    *nodeport.Holder // nil until Run
	hits      map[nodeport.Port]report.HitPort
	repairs   []report.Repair
	leftovers []report.Leftover
}

// New checks the Config and the kernel. It changes no rule.
func New(ctx context.Context, config Config) (*Proxier, error) {
	s, err := newSettings(config)
	if err != nil {
		return nil, err
	}
	if s.Backend == "" {
		if s.Backend, _, err = host.DetectBackend(ctx); err != nil {
			return nil, err
		}
	}
	p := &Proxier{
		settings: s, started: time.Now(), metrics: metrics.New(s.Registry), lock: iptrestore.NewLock(iptrestore.LockPath()),
		store: model.NewStore(), nodeNews: make(chan struct{}, 1), hits: map[nodeport.Port]report.HitPort{},
	}
	p.prober = probe.New(probe.Config{Interval: s.ProbeInterval, Limit: s.ProbeLimit, OnChange: p.probeChanged})
	for _, name := range host.Families {
		f := newFamily(p, name)
		p.families = append(p.families, f)
		if f.primary {
			if err := f.open(ctx); err != nil {
				return nil, fmt.Errorf("%s on the %s backend: %w", name, s.Backend, err)
			}
		}
	}
	p.metrics.EndpointChanges.WithLabelValues()
	p.metrics.ServiceChanges.WithLabelValues()
	p.publishPending()
	p.metrics.Scrape(p.snapshot)
	return p, nil
}

// Run serves until ctx ends, and leaves the rules in the kernel. It writes
// nothing until Services and EndpointSlices have each been replaced once and
// the Node has been set. It can be called only once.
func (p *Proxier) Run(ctx context.Context) error {
	holder, err := nodeport.New(ctx, nodeport.Config{Mode: p.settings.NodePortHold, OnHit: p.portHit})
	if err != nil {
		return err
	}
	defer holder.Close()
	p.mu.Lock()
	p.holder = holder
	p.mu.Unlock()

	var workers sync.WaitGroup
	workers.Go(func() { p.prober.Run(ctx) })
	workers.Go(func() { p.survey(ctx) })
	for _, f := range p.families {
		workers.Go(func() { f.run(ctx, holder) })
	}
	workers.Wait()
	return nil
}

// Apply takes in an Update without waiting for the kernel. It may be called
// before Run.
func (p *Proxier) Apply(u *Update) {
	p.mu.Lock()
	defer p.mu.Unlock()
	wasComplete := p.store.Complete()
	changes, nodeChanged := p.store.Apply(u)
	if node := p.store.Node(); node != nil {
		p.lastNode = node
	}
	if nodeChanged {
		signal(p.nodeNews)
	}
	slices := 0
	for _, c := range changes {
		if c.Endpoints {
			slices++
		}
	}
	p.metrics.EndpointChanges.WithLabelValues().Add(float64(slices))
	p.metrics.ServiceChanges.WithLabelValues().Add(float64(len(changes) - slices))
	if !p.store.Complete() {
		return
	}
	for _, f := range p.families {
		if nodeChanged || !wasComplete {
			f.enqueueReview()
		}
		if wasComplete { // The first write covers every Service anyway.
			f.enqueue(changes)
		}
	}
	p.publishPending()
}

// publishPending needs mu.
func (p *Proxier) publishPending() {
	var services, slices int
	for _, f := range p.families {
		services += f.queue.waiting.services + f.queue.taken.services
		slices += f.queue.waiting.slices + f.queue.taken.slices
	}
	p.metrics.ServicesPending.WithLabelValues().Set(float64(services))
	p.metrics.EndpointsPending.WithLabelValues().Set(float64(slices))
}

func (p *Proxier) family(ipv6 bool) *family {
	if ipv6 {
		return p.families[1]
	}
	return p.families[0]
}

// signal wakes whoever receives from a channel with room for one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
