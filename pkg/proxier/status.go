package proxier

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/nodeport"
	"github.com/sluice/sluice/pkg/report"
)

// Health is what the health endpoints answer from.
type Health = report.Health

// Status is what "sluice status -o json" prints.
type Status = report.Status

// Health follows the oldest change that is not yet in the kernel. An outage of
// the source therefore does not fail it, nor does a family without Services.
func (p *Proxier) Health() Health {
	c := p.cluster.Load()
	h := Health{NodeEligible: c.Node() != nil && !c.Node().Leaving, Ready: true}
	waiting := p.takeover.Waiting()
	for _, f := range p.families {
		s, idle, oldest := f.state(), c.Count(f.name) == 0, f.queue.progress.Load().since
		if s.unavailable != "" {
			if f.stranded(c) {
				h.Ready, h.Families = false, append(h.Families, report.FamilyHealth{Family: string(f.name)})
			}
			continue
		}
		h.Ready = h.Ready && (f.serving.Load() && f.firewall.Tried() && f.failover.Tried() || idle && !f.primary())
		h.Families = append(h.Families, report.FamilyHealth{
			Family: string(f.name), LastUpdated: s.committedAt,
			Healthy: idle || waiting || oldest.IsZero() || time.Since(oldest) < 2*p.settings.SyncPeriod,
		})
	}
	h.Ready = h.Ready && !p.takeover.Retiring()
	return h
}

// stranded reports whether the family cannot be served, though it has Services
// and is that of the Node's first address.
func (f *family) stranded(c *cluster) bool {
	return f.state().unavailable != "" && c.Count(f.name) > 0 &&
		c.lastNode != nil && len(c.lastNode.IPs) > 0 && ipfamily.Of(c.lastNode.IPs[0]) == f.name
}

// Status never waits for a write. It leaves Source and Version empty.
func (p *Proxier) Status() Status { return p.snapshot().Status }

func (p *Proxier) snapshot() (s metrics.Snapshot) {
	c, h := p.cluster.Load(), p.Health()
	scheduler := p.settings.planner.Scheduling.Default
	s.Status = Status{
		Time: time.Now(), Started: p.started, Node: p.settings.NodeName, NodeMissing: c.NodeMissing(),
		Backend: p.driver.Backend(),
		Healthy: h.Healthy(), Synced: h.Ready, Ports: report.Ports{Mode: string(p.settings.NodePortHold)},
		Mode: p.settings.planner.Mode, Dataplane: p.driver.Name(), Scheduler: scheduler.String(),
		SchedulerFallbacks: slices.Concat(c.fallbacks.Values()...),
	}
	s.Committed = p.committedVersions(c) // Before the quarantines, which qualify it.
	p.takeover.Describe(&s.Status)
	p.describeHealth(c, &s)
	s.Unprobeable = p.unprobeable(c)
	s.Ports.Hit, s.PortHits = p.hits.List()
	for _, f := range p.families {
		f.describe(c, &s)
	}
	slices.SortFunc(s.Repairs, func(a, b report.Repair) int { return a.Time.Compare(b.Time) })
	s.Repairs = latestRepairs(s.Repairs)
	if holder := p.holder.Load(); holder != nil {
		describePorts(holder.Stats(), &s)
	}
	return s
}

func (f *family) describe(c *cluster, out *metrics.Snapshot) {
	// In this order, a change that is no longer pending is in the state.
	queued, s := f.queue.progress.Load(), f.state()
	if s.unavailable != "" {
		out.Families = append(out.Families, report.Family{Name: string(f.name), Unavailable: s.unavailable})
		return
	}
	family := report.Family{
		Name: string(f.name), Rules: s.rules, LastWrite: s.lastWrite, Backoff: s.backoff, PendingSince: queued.since,
		Pending:   c.Count(f.name),
		Repairing: !s.repairSince.IsZero(),
	}
	if s.commit != nil {
		counts := s.commit.Plan.Counts()
		family.Services, family.Endpoints = counts.Services, counts.Endpoints
		family.Pending = queued.services + queued.slices + len(s.commit.SetAside)
		out.Quarantined = append(out.Quarantined, s.commit.Quarantined...)
	}
	if !family.PendingSince.IsZero() {
		family.Pending = max(family.Pending, 1) // A repair, or a change of the Node.
	}
	out.Families = append(out.Families, family)
	out.Conflicts = append(out.Conflicts, s.conflicts...)
	out.Closed = append(out.Closed, s.closed...)
	out.Degraded = slices.Concat(out.Degraded, s.features.Degraded, f.balancer.degraded())
	out.Repairs = append(out.Repairs, s.repairs...)
	out.Lock = cmp.Or(s.lock, out.Lock)
	out.ServicesPending, out.SlicesPending = out.ServicesPending+queued.services, out.SlicesPending+queued.slices
}

func describePorts(stats nodeport.Stats, s *metrics.Snapshot) {
	s.Ports.Held, s.PortsLeftOut = stats.Held, stats.LeftOut
	for _, b := range stats.Busy {
		s.Ports.Busy = append(s.Ports.Busy, report.BusyPort{
			Port: b.Port.Addr.Port(), Protocol: strings.ToUpper(string(b.Port.Protocol)), Error: b.Err.Error(),
		})
	}
	for _, spared := range stats.Exempt {
		s.Ports.Spared = append(s.Ports.Spared, report.SparedPort{
			Port: spared.Number.Port, Protocol: strings.ToUpper(string(spared.Number.Protocol)), Reason: spared.Reason,
		})
	}
}

// scrape adds the kernel's counters, which only the metrics show.
func (p *Proxier) scrape() metrics.Snapshot {
	s := p.snapshot()
	if slices.ContainsFunc(p.families, func(f *family) bool { return f.state().features.Accounting }) {
		s.InvalidDropped, s.LocalhostAccepted = planes.CountedPackets()
	}
	return s
}
