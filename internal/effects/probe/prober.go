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
)

// DefaultLimit is the number of endpoints that are probed at most.
const DefaultLimit = 256

// Config configures a Prober.
type Config struct {
	Interval time.Duration // The mean time between probes; DefaultInterval if 0.
	Limit    int           // DefaultLimit if 0.
	// OnChange, if set, is called from the Prober's goroutines, with no lock
	// held, after an endpoint of the service was ejected or has returned.
	OnChange func(service string)
}

// Stats is a Prober's state at one moment.
type Stats struct {
	Probed    int
	OverLimit int        // Endpoints that are not probed, and so count as alive.
	Ejected   []Ejection // Sorted by service and endpoint.
	Ejections uint64     // Since the start.
}

// Ejection is an endpoint that is out.
type Ejection struct {
	Service   string
	Endpoint  netip.AddrPort
	Since     time.Time
	LastError string
}

// Prober probes the endpoints of services. Its methods are safe for concurrent use.
type Prober struct {
	cfg     Config
	connect func(context.Context, netip.AddrPort) error
	workers sync.WaitGroup

	mu        sync.Mutex
	running   context.Context // Run's context, while it runs.
	services  map[string]*service
	ejections uint64
	saidLimit bool
}

type service struct {
	endpoints []netip.AddrPort
	targets   map[netip.AddrPort]*target // Those that are probed.
}

// New returns a Prober that sends nothing until Run is called.
func New(cfg Config) *Prober {
	if cfg.Interval <= 0 {
		cfg.Interval = DefaultInterval
	}
	if cfg.Limit <= 0 {
		cfg.Limit = DefaultLimit
	}
	if cfg.OnChange == nil {
		cfg.OnChange = func(string) {}
	}
	return &Prober{cfg: cfg, connect: Handshake, services: map[string]*service{}}
}

// Run probes until ctx ends.
func (p *Prober) Run(ctx context.Context) {
	p.mu.Lock()
	p.running = ctx
	p.rebalance()
	p.mu.Unlock()

	<-ctx.Done()

	p.mu.Lock()
	p.running = nil
	p.mu.Unlock()
	p.workers.Wait()
}

// Watch replaces the endpoints of a service; none forgets it. An endpoint that
// is new to the list, and for which startEjected (if not nil) returns true, is
// out until it answers. startEjected must not call the Prober.
func (p *Prober) Watch(name string, endpoints []netip.AddrPort, startEjected func(netip.AddrPort) bool) {
	endpoints = slices.Compact(slices.SortedFunc(slices.Values(endpoints), netip.AddrPort.Compare))
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.services[name]
	if s == nil {
		s = &service{targets: map[netip.AddrPort]*target{}}
		p.services[name] = s
	}
	for endpoint := range s.targets {
		if !contains(endpoints, endpoint) {
			s.drop(endpoint)
		}
	}
	for _, endpoint := range endpoints {
		if startEjected != nil && !contains(s.endpoints, endpoint) && startEjected(endpoint) {
			s.targets[endpoint] = &target{service: name, endpoint: endpoint, health: leftOut()}
		}
	}
	s.endpoints = endpoints
	if len(endpoints) == 0 {
		delete(p.services, name)
	}
	p.rebalance()
}

// Ejected reports whether the service's endpoint is out.
func (p *Prober) Ejected(name string, endpoint netip.AddrPort) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.services[name]
	return s != nil && s.targets[endpoint] != nil && s.targets[endpoint].ejected()
}

// Stats returns the Prober's state.
func (p *Prober) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := Stats{Ejections: p.ejections}
	for _, name := range slices.Sorted(maps.Keys(p.services)) {
		s := p.services[name]
		stats.Probed += len(s.targets)
		stats.OverLimit += len(s.endpoints) - len(s.targets)
		for _, endpoint := range s.endpoints {
			if t := s.targets[endpoint]; t != nil && t.ejected() {
				stats.Ejected = append(stats.Ejected, Ejection{name, endpoint, t.since, t.lastError})
			}
		}
	}
	return stats
}

// rebalance shares the limit evenly, and what a small service leaves goes to the
// larger ones. So a huge service cannot crowd out the API servers.
func (p *Prober) rebalance() {
	names := slices.SortedFunc(maps.Keys(p.services), func(a, b string) int {
		return cmp.Or(len(p.services[a].endpoints)-len(p.services[b].endpoints), cmp.Compare(a, b))
	})
	room := p.cfg.Limit
	for i, name := range names {
		s, waiting := p.services[name], len(names)-i
		share := min(len(s.endpoints), (room+waiting-1)/waiting)
		room -= share
		p.shrink(name, s, share)
		p.grow(name, s, share)
		if share < len(s.endpoints) && p.running != nil && !p.saidLimit {
			p.saidLimit = true
			klog.FromContext(p.running).Error(nil, "Too many endpoints to probe; the rest count as alive", "limit", p.cfg.Limit, "service", name)
		}
	}
}

// shrink stops probing all but share endpoints, the healthy ones first.
func (p *Prober) shrink(name string, s *service, share int) {
	for _, ejected := range []bool{false, true} {
		for endpoint, t := range s.targets {
			if len(s.targets) <= share {
				return
			}
			if t.ejected() != ejected {
				continue
			}
			s.drop(endpoint)
			if ejected && p.running != nil {
				p.workers.Go(func() { p.cfg.OnChange(name) })
			}
		}
	}
}

// grow sees to it that share endpoints are being probed.
func (p *Prober) grow(name string, s *service, share int) {
	for _, endpoint := range s.endpoints {
		if len(s.targets) >= share {
			break
		}
		if s.targets[endpoint] == nil {
			s.targets[endpoint] = &target{service: name, endpoint: endpoint}
		}
	}
	for _, t := range s.targets {
		if t.stop == nil && p.running != nil {
			var ctx context.Context
			ctx, t.stop = context.WithCancel(p.running)
			p.workers.Go(func() { p.follow(ctx, t) })
		}
	}
}

func (s *service) drop(endpoint netip.AddrPort) {
	if stop := s.targets[endpoint].stop; stop != nil {
		stop()
	}
	delete(s.targets, endpoint)
}

func contains(sorted []netip.AddrPort, endpoint netip.AddrPort) bool {
	_, ok := slices.BinarySearchFunc(sorted, endpoint, netip.AddrPort.Compare)
	return ok
}
