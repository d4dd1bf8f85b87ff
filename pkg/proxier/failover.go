package proxier

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/metrics"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/effects/failover"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// newFailover returns nil if failover is off.
func (p *Proxier) newFailover(family ipfamily.Family) *failover.Monitor {
	if !p.settings.Failover {
		return nil
	}
	return failover.New(failover.Config{
		Family: family, Health: p.health, Objects: func() model.Snapshot { return p.cluster.Load().Snapshot },
	})
}

// runFailover works until ctx ends. Without failover it only removes what a killed Sluice has left of it.
func (f *family) runFailover(ctx context.Context) {
	if f.failover != nil {
		f.failover.Run(ctx)
	} else if err := sensor.Remove(f.name); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove the table of failover, which is off")
	}
}

func (p *Proxier) silentToProbes(endpoint netip.AddrPort) {
	p.family(ipfamily.Of(endpoint.Addr())).failover.Suspect(endpoint)
}

// describeHealth lists each Service's ejected endpoints once, whoever has ejected them.
func (p *Proxier) describeHealth(c *cluster, s *metrics.Snapshot) {
	probes := p.probes.Stats()
	s.Probed, s.Ejections = probes.Probed, probes.Ejections
	for _, f := range p.families {
		stats := f.failover.Stats()
		s.Ejected, s.Degraded = append(s.Ejected, stats.Ejected...), append(s.Degraded, stats.Degraded...)
		s.Ejections, s.FailoverProbes, s.Resets = s.Ejections+stats.Ejections, s.FailoverProbes+stats.Probes,
			s.Resets+stats.Resets
	}
	order := func(a, b report.Ejection) int {
		return cmp.Or(cmp.Compare(a.Service, b.Service), a.Endpoint.Compare(b.Endpoint))
	}
	s.Ejected = append(s.Ejected, probes.Ejected...)
	slices.SortStableFunc(s.Ejected, order)
	s.Ejected = slices.CompactFunc(s.Ejected, func(a, b report.Ejection) bool { return order(a, b) == 0 })
	var places map[netip.Addr]report.Place
	for i, e := range s.Ejected {
		if i == 0 || e.Service != s.Ejected[i-1].Service {
			places = c.Entry(model.ParseName(e.Service)).Places()
		}
		s.Ejected[i].Place = places[e.Endpoint.Addr()]
	}
}
