package metrics

import (
	"time"

	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/pkg/report"
)

// Snapshot is the state that is read when Prometheus scrapes.
type Snapshot struct {
	report.Status
	PortsLeftOut, Probed           int
	ServicesPending, SlicesPending int
	PortHits, Ejections            uint64
	// From the kernel's nfacct objects; nil without them.
	InvalidDropped, LocalhostAccepted *uint64
}

// scraped is a metric whose values come from a Snapshot.
type scraped struct {
	desc   *metrics.Desc
	kind   metrics.ValueType
	values func(s *Snapshot, emit func(value float64, labels ...string))
}

func describe(name, help string, labels ...string) *metrics.Desc {
	return metrics.NewDesc(name, help, labels, nil, metrics.ALPHA, "")
}

func single[N int | uint64 | float64](kind metrics.ValueType, name, help string, value func(*Snapshot) N) scraped {
	return scraped{describe(name, help), kind, func(s *Snapshot, emit func(float64, ...string)) { emit(float64(value(s))) }}
}

func perFamily(name, help string, value func(*Snapshot, report.Family) float64) scraped {
	return scraped{describe(name, help, FamilyLabel), metrics.GaugeValue, func(s *Snapshot, emit func(float64, ...string)) {
		for _, f := range s.Families {
			emit(value(s, f), f.Name)
		}
	}}
}

func optional(name, help string, value func(*Snapshot) *uint64) scraped {
	return scraped{describe(name, help), metrics.CounterValue, func(s *Snapshot, emit func(float64, ...string)) {
		if v := value(s); v != nil {
			emit(float64(*v))
		}
	}}
}

func (s *Snapshot) age(since time.Time) float64 {
	if since.IsZero() {
		return 0
	}
	return s.Time.Sub(since).Seconds()
}

func scrapedMetrics() []scraped {
	const gauge, counter = metrics.GaugeValue, metrics.CounterValue
	return []scraped{
		perFamily("sluice_services", "Services that have rules.", func(_ *Snapshot, f report.Family) float64 { return float64(f.Services) }),
		perFamily("sluice_endpoints", "Serving endpoints of all Service ports.", func(_ *Snapshot, f report.Family) float64 { return float64(f.Endpoints) }),
		perFamily("sluice_oldest_pending_change_seconds", "Age of the oldest change not yet written.", func(s *Snapshot, f report.Family) float64 { return s.age(f.PendingSince) }),
		{describe("sluice_committed_resource_version", "The resource version up to which the kernel has every change.", "resource"), gauge,
			func(s *Snapshot, emit func(float64, ...string)) {
				emit(float64(s.Committed.Services), "services")
				emit(float64(s.Committed.EndpointSlices), "endpointslices")
			}},
		single(gauge, "sluice_lock_waiting_seconds", "How long the current wait for the xtables lock has lasted, once over a second.", func(s *Snapshot) float64 {
			if s.Lock == nil {
				return 0
			}
			return s.age(s.Lock.WaitingSince)
		}),
		single(gauge, "kubeproxy_sync_proxy_rules_endpoint_changes_pending", "EndpointSlice changes not yet written.", func(s *Snapshot) int { return s.SlicesPending }),
		single(gauge, "kubeproxy_sync_proxy_rules_service_changes_pending", "Service changes not yet written.", func(s *Snapshot) int { return s.ServicesPending }),
		single(gauge, "sluice_node_missing", "1 while no Node has this node's name.", func(s *Snapshot) int { return map[bool]int{true: 1}[s.NodeMissing] }),
		single(gauge, "sluice_quarantined_services", "Services whose rules the kernel rejects.", func(s *Snapshot) int { return len(s.Quarantined) }),
		single(gauge, "sluice_conflicts", "Addresses and ports that several Services claim.", func(s *Snapshot) int { return len(s.Conflicts) }),
		single(gauge, "sluice_degraded_features", "Kernel features that the rules do without.", func(s *Snapshot) int { return len(s.Degraded) }),
		single(gauge, "sluice_leftover_rulesets", "Places with Service rules that this proxy does not maintain.", func(s *Snapshot) int { return len(s.Leftovers) }),
		single(gauge, "sluice_nodeports_held", "Sockets that hold a NodePort.", func(s *Snapshot) int { return s.Ports.Held }),
		single(gauge, "sluice_nodeports_busy", "NodePorts that could not be bound.", func(s *Snapshot) int { return len(s.Ports.Busy) }),
		single(gauge, "sluice_nodeports_left_out", "NodePorts not held for lack of descriptors.", func(s *Snapshot) int { return s.PortsLeftOut }),
		single(counter, "sluice_nodeport_hits_total", "Connections and datagrams that passed the rules and reached a held port.", func(s *Snapshot) uint64 { return s.PortHits }),
		single(gauge, "sluice_probed_endpoints", "Endpoints that are probed.", func(s *Snapshot) int { return s.Probed }),
		single(gauge, "sluice_ejected_endpoints", "Endpoints that fail their probes.", func(s *Snapshot) int { return len(s.Ejected) }),
		single(counter, "sluice_ejections_total", "Times that an endpoint was ejected.", func(s *Snapshot) uint64 { return s.Ejections }),
		optional("kubeproxy_iptables_ct_state_invalid_dropped_packets_total", "Forwarded packets dropped because conntrack found them invalid.", func(s *Snapshot) *uint64 { return s.InvalidDropped }),
		optional("kubeproxy_iptables_localhost_nodeports_accepted_packets_total", "Connections to NodePorts on localhost.", func(s *Snapshot) *uint64 { return s.LocalhostAccepted }),
	}
}

type collector struct {
	metrics.BaseStableCollector
	metrics  []scraped
	snapshot func() Snapshot
}

// Scrape adds the metrics that are read from a Snapshot at each scrape.
func (m *Metrics) Scrape(snapshot func() Snapshot) {
	if m.registry != nil {
		m.registry.CustomMustRegister(&collector{metrics: scrapedMetrics(), snapshot: snapshot})
	}
}

func (c *collector) DescribeWithStability(out chan<- *metrics.Desc) {
	for _, m := range c.metrics {
		out <- m.desc
	}
}

func (c *collector) CollectWithStability(out chan<- metrics.Metric) {
	s := c.snapshot()
	for _, m := range c.metrics {
		m.values(&s, func(value float64, labels ...string) {
			out <- metrics.NewLazyConstMetric(m.desc, m.kind, value, labels...)
		})
	}
}
