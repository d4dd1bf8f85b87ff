// Package probe finds endpoints that are listed as ready, but do not answer TCP.
package probe

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// DefaultLimit is the number of endpoints that are probed at most.
const DefaultLimit = 256

// Config configures a Prober.
type Config struct {
	Interval time.Duration // The mean time between probes; DefaultInterval if 0.
	Limit    int           // DefaultLimit if 0.
	// Health gets the verdicts.
	Health *liveness.Store
	// OnSilent, if set, is told each time that an endpoint which is out gives no answer at all.
	OnSilent func(netip.AddrPort)
}

// Service is a Service in one IP family.
type Service struct {
	Name   model.Name
	Family ipfamily.Family
}

func (s Service) compare(other Service) int {
	return cmp.Or(model.CompareNames(s.Name, other.Name), cmp.Compare(s.Family, other.Family))
}

// Stats is a Prober's state at one moment.
type Stats struct {
	Probed    int
	Ejected   []report.Ejection // Sorted by Service and endpoint.
	Ejections uint64            // Since the start.
}

// Prober probes the endpoints of Services. Its methods are safe for concurrent use.
type Prober struct {
	Config
	connect Method
	workers sync.WaitGroup

	mu       sync.Mutex
	running  context.Context // Run's context, while it runs.
	services map[Service][]netip.AddrPort
	// probed has the function that ends each endpoint's worker, or nil before Run.
	probed    map[netip.AddrPort]context.CancelFunc
	ejections uint64
	saidLimit bool
}

// New returns a Prober that sends nothing until Run is called.
func New(config Config) *Prober {
	config.Interval, config.Limit = cmp.Or(config.Interval, DefaultInterval), cmp.Or(config.Limit, DefaultLimit)
	return &Prober{
		Config: config, connect: Handshake,
		services: map[Service][]netip.AddrPort{}, probed: map[netip.AddrPort]context.CancelFunc{},
	}
}

// Run probes until ctx ends.
func (p *Prober) Run(ctx context.Context) {
	p.mu.Lock()
	p.running = ctx
	p.rebalance(nil)
	p.mu.Unlock()

	<-ctx.Done()

	p.mu.Lock()
	p.running = nil
	p.mu.Unlock()
	p.workers.Wait()
}

// Watch replaces the endpoints of a Service; none forgets it. Those in leftOut are
// out until they answer. Both lists are sorted.
func (p *Prober) Watch(service Service, endpoints, leftOut []netip.AddrPort) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.services[service] = endpoints
	if len(endpoints) == 0 {
		delete(p.services, service)
	}
	p.rebalance(leftOut)
}

// Stats returns the Prober's state.
func (p *Prober) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats, health := Stats{Probed: len(p.probed), Ejections: p.ejections}, p.Health.Snapshot()
	for _, service := range slices.SortedFunc(maps.Keys(p.services), Service.compare) {
		for _, endpoint := range p.services[service] {
			if e, out := health[liveness.Scheduled(endpoint)]; out {
				stats.Ejected = append(stats.Ejected,
					report.Ejection{
						Service: service.Name.String(), Endpoint: endpoint, Since: e.Since, Error: e.Reason,
						Cause: e.Cause.Report(),
					})
			}
		}
	}
	return stats
}

// rebalance starts and ends workers. An endpoint that is not probed counts as alive.
func (p *Prober) rebalance(leftOut []netip.AddrPort) {
	chosen := p.choose(leftOut)
	for endpoint, stop := range p.probed {
		if _, stays := chosen[endpoint]; stays {
			continue
		}
		if stop != nil {
			stop()
		}
		delete(p.probed, endpoint)
		p.Health.Restore(liveness.Scheduled(endpoint))
	}
	for endpoint, service := range chosen {
		stop, known := p.probed[endpoint]
		if !known && model.Contains(leftOut, endpoint) {
			p.eject(endpoint, "left out before the restart, and not yet probed")
		}
		if stop == nil && p.running != nil {
			var ctx context.Context
			logger := klog.FromContext(p.running).WithValues("service", service.Name.String(), "endpoint", endpoint)
			ctx, stop = context.WithCancel(klog.NewContext(p.running, logger))
			p.workers.Go(func() { p.follow(ctx, endpoint) })
		}
		p.probed[endpoint] = stop
	}
}

// choose shares the limit evenly, and what a small Service leaves goes to the
// larger ones. So a huge Service cannot crowd out the API servers.
func (p *Prober) choose(leftOut []netip.AddrPort) map[netip.AddrPort]Service {
	services := slices.SortedFunc(maps.Keys(p.services), func(a, b Service) int {
		return cmp.Or(len(p.services[a])-len(p.services[b]), a.compare(b))
	})
	health, chosen := p.Health.Snapshot(), map[netip.AddrPort]Service{}
	// Endpoints that are out keep their places first, and then those that have one.
	rank := func(e netip.AddrPort) int {
		switch _, probed := p.probed[e]; {
		case health.Out(liveness.Scheduled(e)), model.Contains(leftOut, e):
			return 0
		case probed:
			return 1
		}
		return 2
	}
	for i, service := range services {
		endpoints, waiting := slices.Clone(p.services[service]), len(services)-i
		share := min(len(endpoints), (p.Limit-len(chosen)+waiting-1)/waiting)
		slices.SortStableFunc(endpoints, func(a, b netip.AddrPort) int { return rank(a) - rank(b) })
		for _, endpoint := range endpoints[:share] {
			chosen[endpoint] = service
		}
		if share < len(endpoints) && p.running != nil && !p.saidLimit {
			p.saidLimit = true
			klog.FromContext(p.running).Error(nil, "Too many endpoints to probe; the rest count as alive",
				"limit", p.Limit, "service", service.Name.String())
		}
	}
	return chosen
}
