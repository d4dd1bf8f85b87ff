// Package metrics defines the data plane's metrics: kube-proxy's under its own
// names, labels and buckets, and Sluice's under "sluice_". No label takes its
// value from an API object, except while that object is in quarantine.
package metrics

import (
	"slices"

	"k8s.io/component-base/metrics"
)

// Metrics records nothing unless New was given a registry.
type Metrics struct {
	// kube-proxy's.
	SyncDuration, FullSyncDuration, PartialSyncDuration *metrics.HistogramVec
	ProgrammingDuration, ConntrackDuration              *metrics.HistogramVec
	LastSync, LastQueued                                *metrics.GaugeVec
	EndpointChanges, ServiceChanges                     *metrics.CounterVec
	RestoreFailures, PartialRestoreFailures             *metrics.CounterVec
	SyncFailures, CleanupFailures                       *metrics.CounterVec // of nftables
	ConntrackDeleted                                    *metrics.CounterVec
	Rules, RulesWritten, NoLocalEndpoints               *metrics.GaugeVec

	// Sluice's.
	LockWait, LockHold, RestoreDuration, BatchRules *metrics.HistogramVec
	Writes, Failures, Checks, Repairs               *metrics.CounterVec
	Backoff, Quarantined                            *metrics.GaugeVec

	registry metrics.KubeRegistry
}

// FamilyLabel has the value "IPv4" or "IPv6".
const FamilyLabel = "ip_family"

// New creates the metrics in registry, which may be nil.
func New(registry metrics.KubeRegistry) *Metrics {
	const sync = "kubeproxy_sync_proxy_rules_"
	m := &Metrics{registry: registry}
	seconds := metrics.ExponentialBuckets(0.001, 2, 15)
	programming := slices.Concat([]float64{0, 0.25, 0.5},
		metrics.LinearBuckets(1, 1, 59), metrics.LinearBuckets(60, 5, 12), metrics.LinearBuckets(120, 30, 7))

	m.SyncDuration = m.histogram(sync+"duration_seconds",
		"Time to render and write a batch of changes, without the wait for the lock.", seconds)
	m.FullSyncDuration = m.histogram("kubeproxy_sync_full_proxy_rules_duration_seconds",
		"Time to write a batch that covers every Service.", seconds)
	m.PartialSyncDuration = m.histogram("kubeproxy_sync_partial_proxy_rules_duration_seconds",
		"Time to write a batch that covers only changed Services.", seconds)
	m.ProgrammingDuration = m.histogram("kubeproxy_network_programming_duration_seconds",
		"Time from the change behind an EndpointSlice update to its rules.", programming)
	m.ConntrackDuration = m.histogram("kubeproxy_conntrack_reconciler_sync_duration_seconds",
		"Time of one pass over the conntrack table.", seconds)
	m.LastSync = m.gauge(sync+"last_timestamp_seconds", "When the rules were last brought up to date.", FamilyLabel)
	m.LastQueued = m.gauge(sync+"last_queued_timestamp_seconds", "When a change was last queued.", FamilyLabel)
	m.EndpointChanges = m.counter(sync+"endpoint_changes_total", "EndpointSlice changes seen.")
	m.ServiceChanges = m.counter(sync+"service_changes_total", "Service changes seen.")
	m.RestoreFailures = m.counter(sync+"iptables_restore_failures_total", "Writes that failed.", FamilyLabel)
	m.PartialRestoreFailures = m.counter(sync+"iptables_partial_restore_failures_total",
		"Writes of only changed Services that failed.", FamilyLabel)
	m.SyncFailures = m.counter(sync+"nftables_sync_failures_total", "Writes to nftables that failed.", FamilyLabel)
	m.CleanupFailures = m.counter(sync+"nftables_cleanup_failures_total",
		"Deletions of unused nftables chains and sets that failed.", FamilyLabel)
	m.ConntrackDeleted = m.counter("kubeproxy_conntrack_reconciler_deleted_entries_total",
		"Stale conntrack entries deleted.", FamilyLabel)
	m.Rules = m.gauge(sync+"iptables_total", "Rules that the proxy owns.", "table", FamilyLabel)
	m.RulesWritten = m.gauge(sync+"iptables_last", "Rules in the last write.", "table", FamilyLabel)
	m.NoLocalEndpoints = m.gauge(sync+"no_local_endpoints_total",
		"Service ports with a Local traffic policy and endpoints only elsewhere.", "traffic_policy", FamilyLabel)

	m.LockWait = m.histogram("sluice_lock_wait_seconds", "Time that a write waited for the xtables lock.",
		metrics.ExponentialBuckets(0.001, 2, 18))
	m.LockHold = m.histogram("sluice_lock_hold_seconds", "Time that a write held the xtables lock.", seconds)
	m.RestoreDuration = m.histogram("sluice_restore_duration_seconds",
		"Time that a write spent in iptables-restore, or in nftables.", seconds)
	m.BatchRules = m.histogram("sluice_batch_rules", "Rules added or deleted by a write.",
		metrics.ExponentialBuckets(1, 4, 11))
	m.Writes = m.counter("sluice_writes_total",
		"Writes that changed the kernel, by kind: rewrite, withdraw, reweigh or collect.", FamilyLabel, "kind")
	m.Failures = m.counter("sluice_restore_failures_total",
		"Failed writes by cause. The cause lock counts warnings about a long wait.", FamilyLabel, "cause")
	m.Checks = m.counter("sluice_drift_checks_total",
		"Times that the rules were checked for changes by other programs.", FamilyLabel)
	m.Repairs = m.counter("sluice_repairs_total", "Times that another program's change to the rules was found.",
		FamilyLabel)
	m.Backoff = m.gauge("sluice_backoff_seconds", "Current step of the backoff after a failed write or a busy lock.",
		FamilyLabel)
	m.Quarantined = m.gauge("sluice_quarantined_service", "1 for each Service whose rules the kernel rejects.",
		FamilyLabel, "service")
	return m
}

func (m *Metrics) register(metric metrics.Registerable) {
	if m.registry != nil {
		m.registry.MustRegister(metric)
	}
}

func (m *Metrics) histogram(name, help string, buckets []float64) *metrics.HistogramVec {
	h := metrics.NewHistogramVec(&metrics.HistogramOpts{Name: name, Help: help, Buckets: buckets},
		[]string{FamilyLabel})
	m.register(h)
	return h
}

func (m *Metrics) gauge(name, help string, labels ...string) *metrics.GaugeVec {
	g := metrics.NewGaugeVec(&metrics.GaugeOpts{Name: name, Help: help}, labels)
	m.register(g)
	return g
}

func (m *Metrics) counter(name, help string, labels ...string) *metrics.CounterVec {
	c := metrics.NewCounterVec(&metrics.CounterOpts{Name: name, Help: help}, labels)
	m.register(c)
	return c
}
