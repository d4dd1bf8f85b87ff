package metrics

import (
	"strings"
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
	FailoverProbes, Resets         uint64
	// From the kernel's nfacct objects; nil without them.
	InvalidDropped, LocalhostAccepted *uint64
}

// reading is one metric's values in a Snapshot.
type reading struct {
	name, help string
	kind       metrics.ValueType
	// label is the metric's one label, if any. values is keyed by its value.
	label  string
	values map[string]float64
}

func gauge[N int | float64](name, help string, value N) reading {
	return reading{name, help, metrics.GaugeValue, "", map[string]float64{"": float64(value)}}
}

// counter has no series while value is nil.
func counter(name, help string, value *uint64) reading {
	r := reading{name, help, metrics.CounterValue, "", nil}
	if value != nil {
		r.values = map[string]float64{"": float64(*value)}
	}
	return r
}

func gauges(name, help, label string, values map[string]float64) reading {
	return reading{name, help, metrics.GaugeValue, label, values}
}

func (s Snapshot) age(since time.Time) float64 {
	if since.IsZero() {
		return 0
	}
	return s.Time.Sub(since).Seconds()
}

// readings returns the same metrics, in the same order, for any Snapshot.
func (s Snapshot) readings() []reading {
	services, endpoints, pending := map[string]float64{}, map[string]float64{}, map[string]float64{}
	for _, f := range s.Families {
		services[f.Name], endpoints[f.Name] = float64(f.Services), float64(f.Endpoints)
		pending[f.Name] = s.age(f.PendingSince)
	}
	committed := map[string]float64{
		"services": float64(s.Committed.Services), "endpointslices": float64(s.Committed.EndpointSlices),
	}
	unreachable := map[string]float64{"": 0}
	for _, e := range s.Ejected {
		if e.Cause == report.DeadAddress {
			unreachable[e.Node]++
		}
	}
	var lockWait float64
	if s.Lock != nil {
		lockWait = s.age(s.Lock.WaitingSince)
	}
	return []reading{
		gauges("sluice_services", "Services that have rules.", FamilyLabel, services),
		gauges("sluice_endpoints", "Serving endpoints of all Service ports.", FamilyLabel, endpoints),
		gauges("sluice_oldest_pending_change_seconds", "Age of the oldest change not yet written.", FamilyLabel,
			pending),
		gauges("sluice_committed_resource_version", "The resource version up to which the kernel has every change.",
			"resource", committed),
		gauge("sluice_lock_waiting_seconds",
			"How long the current wait for the xtables lock has lasted, once over a second.", lockWait),
		gauge("kubeproxy_sync_proxy_rules_endpoint_changes_pending", "EndpointSlice changes not yet written.",
			s.SlicesPending),
		gauge("kubeproxy_sync_proxy_rules_service_changes_pending", "Service changes not yet written.",
			s.ServicesPending),
		gauge("sluice_node_missing", "1 while no Node has this node's name.", map[bool]int{true: 1}[s.NodeMissing]),
		gauge("sluice_quarantined_services", "Services whose rules the kernel rejects.", len(s.Quarantined)),
		gauge("sluice_conflicts", "Addresses and ports that several Services claim.", len(s.Conflicts)),
		gauge("sluice_degraded_features", "Kernel features that the rules do without.", len(s.Degraded)),
		gauge("sluice_leftover_rulesets", "Places with Service rules that this proxy does not maintain.",
			len(s.Leftovers)),
		gauge("sluice_nodeports_held", "Sockets that hold a NodePort.", s.Ports.Held),
		gauge("sluice_nodeports_busy", "NodePorts that could not be bound.", len(s.Ports.Busy)),
		gauge("sluice_nodeports_left_out", "NodePorts not held for lack of descriptors.", s.PortsLeftOut),
		counter("sluice_nodeport_hits_total",
			"Connections and datagrams that passed the rules and reached a held port.", &s.PortHits),
		gauge("sluice_probed_endpoints", "Endpoints that are probed.", s.Probed),
		gauge("sluice_ejected_endpoints", "Endpoints that fail their clients or their probes, once for each Service.",
			len(s.Ejected)),
		gauges("sluice_unreachable_endpoints", "Ejected endpoints whose whole address is dead, by their node.",
			"endpoint_node", unreachable),
		counter("sluice_failover_probes_total", "Probes that failover has sent. Healthy traffic causes none.",
			&s.FailoverProbes),
		counter("sluice_failover_resets_total", "Connections reset because their endpoint had left and was silent.",
			&s.Resets),
		counter("sluice_ejections_total", "Times that an endpoint was ejected.", &s.Ejections),
		counter("kubeproxy_iptables_ct_state_invalid_dropped_packets_total",
			"Forwarded packets dropped because conntrack found them invalid.", s.InvalidDropped),
		counter("kubeproxy_iptables_localhost_nodeports_accepted_packets_total",
			"Connections to NodePorts on localhost.", s.LocalhostAccepted),
	}
}

type collector struct {
	metrics.BaseStableCollector
	descs    []*metrics.Desc
	snapshot func() Snapshot
}

// Scrape adds the metrics that are read from a Snapshot at each scrape.
func (m *Metrics) Scrape(snapshot func() Snapshot) {
	if m.registry == nil {
		return
	}
	c := &collector{snapshot: snapshot}
	for _, r := range (Snapshot{}).readings() {
		c.descs = append(c.descs, metrics.NewDesc(r.name, r.help, strings.Fields(r.label), nil, metrics.ALPHA, ""))
	}
	m.registry.CustomMustRegister(c)
}

func (c *collector) DescribeWithStability(out chan<- *metrics.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *collector) CollectWithStability(out chan<- metrics.Metric) {
	for i, r := range c.snapshot().readings() {
		for label, value := range r.values {
			var labels []string
			if r.label != "" {
				labels = []string{strings.ToValidUTF8(label, "?")}
			}
			out <- metrics.NewLazyConstMetric(c.descs[i], r.kind, value, labels...)
		}
	}
}
