package proxier

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/health"
	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

// Health is what the health endpoints answer from.
type Health = health.State

// Status is what "sluice status -o json" prints.
type Status = report.Status

// Health follows the oldest change that is not yet in the kernel. An outage of
// the source therefore does not fail it, nor does a family without Services.
func (p *Proxier) Health() Health {
	p.mu.Lock()
	defer p.mu.Unlock()
	node := p.store.Node()
	h := Health{NodeEligible: node != nil && !node.Leaving, Ready: true}
	for _, f := range p.families {
		idle, oldest := p.store.Count(f.name) == 0, f.queue.oldest()
		if f.shared.unavailable != "" {
			if f.stranded() {
				h.Ready, h.Families = false, append(h.Families, health.FamilyState{Family: f.label})
			}
			continue
		}
		h.Ready = h.Ready && (f.shared.synced || idle && !f.primary)
		h.Families = append(h.Families, health.FamilyState{
			Family: f.label, LastUpdated: f.shared.lastSync,
			Healthy: idle || oldest.IsZero() || time.Since(oldest) < 2*p.settings.SyncPeriod,
		})
	}
	return h
}

// stranded reports whether the family cannot be served, though it has Services
// and is that of the Node's first address. It needs Proxier.mu.
func (f *family) stranded() bool {
	p := f.proxier
	return f.shared.unavailable != "" && p.store.Count(f.name) > 0 &&
		p.lastNode != nil && len(p.lastNode.IPs) > 0 && p.lastNode.IPs[0].Is6() == f.ipv6
}

// Status never waits for a write. It leaves Source and Version empty.
func (p *Proxier) Status() Status {
	status, _ := p.status()
	return status.Status
}

func (p *Proxier) status() (s metrics.Snapshot, accounting bool) {
	h, probes := p.Health(), p.prober.Stats()
	s.Status = Status{
		Time: time.Now(), Started: p.started, Node: p.settings.NodeName, Backend: string(p.settings.Backend),
		Healthy: h.Healthy(), Synced: h.Ready, Ports: report.Ports{Mode: string(p.settings.NodePortHold)},
	}
	s.Probed, s.Ejections = probes.Probed, probes.Ejections
	for _, e := range probes.Ejected {
		s.Ejected = append(s.Ejected, report.Ejection{Service: strings.TrimSuffix(e.Service, ipv6Suffix), Endpoint: e.Endpoint, Since: e.Since, Error: e.LastError})
	}

	p.mu.Lock()
	s.NodeMissing, s.Repairs, s.Leftovers = p.store.NodeMissing(), slices.Clone(p.repairs), p.leftovers
	s.Ports.Hit = slices.SortedFunc(maps.Values(p.hits), func(a, b report.HitPort) int { return b.Last.Compare(a.Last) })
	for _, f := range p.families {
		f.describe(&s.Status)
		accounting = accounting || f.shared.accounting
	}
	holder := p.holder
	p.mu.Unlock()

	if holder != nil {
		describePorts(holder.Stats(), &s)
	}
	return s, accounting
}

// describe needs Proxier.mu.
func (f *family) describe(status *Status) {
	s, q := &f.shared, &f.queue
	if s.unavailable != "" {
		status.Families = append(status.Families, report.Family{Name: f.label, Unavailable: s.unavailable})
		return
	}
	family := report.Family{
		Name: f.label, Services: s.counts.Services, Endpoints: s.counts.Endpoints, Rules: s.ruleCount,
		LastWrite: s.lastWrite, Backoff: s.backoff, PendingSince: q.oldest(),
		Pending: q.waiting.services + q.waiting.slices + q.taken.services + q.taken.slices,
	}
	if !s.synced {
		family.Pending = f.proxier.store.Count(f.name)
	}
	if !family.PendingSince.IsZero() {
		family.Pending = max(family.Pending, 1) // A repair, or a change of the Node.
	}
	status.Families = append(status.Families, family)
	status.Quarantined = append(status.Quarantined, s.quarantined...)
	status.Conflicts = append(status.Conflicts, s.conflicts...)
	status.Degraded = append(status.Degraded, s.degraded...)
	if s.lock != nil {
		status.Lock = s.lock
	}
}

func describePorts(stats nodeport.Stats, s *metrics.Snapshot) {
	s.Ports.Held, s.PortsLeftOut, s.PortHits = stats.Held, stats.LeftOut, stats.Hits
	for _, b := range stats.Busy {
		s.Ports.Busy = append(s.Ports.Busy, report.BusyPort{
			Port: b.Port.Addr.Port(), Protocol: strings.ToUpper(string(b.Port.Protocol)), Error: b.Err.Error(),
		})
	}
}

func (p *Proxier) snapshot() metrics.Snapshot {
	s, accounting := p.status()
	if !accounting {
		return s
	}
	counts, _ := host.CountedPackets() // After an error, this scrape lacks the two counters.
	counted := func(name string) *uint64 {
		if packets, ok := counts[name]; ok {
			return &packets
		}
		return nil
	}
	s.InvalidDropped, s.LocalhostAccepted = counted(rules.InvalidCounter), counted(rules.LocalhostCounter)
	return s
}
