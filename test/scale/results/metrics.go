package results

import "slices"

// Metric names a kind of figure. In all of them, less is better.
type Metric string

// The metrics, as named in the JSON output.
const (
	Start        Metric = "start"
	StartSwept   Metric = "start-swept"
	Restart      Metric = "restart"
	Add          Metric = "add"
	Remove       Metric = "remove"
	NewService   Metric = "new-service"
	ChurnLag     Metric = "churn-lag"
	ChurnLagTail Metric = "churn-lag-p99"
	KernelMemory Metric = "kernel-memory"
	ChurnRemove  Metric = "churn-remove"
	ChurnCPU     Metric = "churn-cpu"
	StartMemory  Metric = "start-memory"
	Memory       Metric = "memory"
	PeakMemory   Metric = "peak-memory"
	Connect      Metric = "connect"
	IdleCPU      Metric = "idle-cpu"
	ChangeOwnCPU Metric = "change-own-cpu"
	ChurnOwnCPU  Metric = "churn-own-cpu"

	NewServiceOwnCPU Metric = "new-service-own-cpu"

	RollLag         Metric = "roll-lag"
	RollSpread      Metric = "roll-spread"
	RollSpreadAfter Metric = "roll-spread-after"
	RollStale       Metric = "roll-stale"

	Takeover       Metric = "takeover"
	TakeoverFailed Metric = "takeover-failed"

	LockShare   Metric = "lock-share"
	LockRelease Metric = "lock-release"
	LockRival   Metric = "lock-rival"

	ConntrackAdd    Metric = "conntrack-add"
	ConntrackRemove Metric = "conntrack-remove"
	ConntrackLag    Metric = "conntrack-lag"
	ConntrackCPU    Metric = "conntrack-cpu"
	ConntrackPeak   Metric = "conntrack-peak-memory"
	ConntrackRest   Metric = "conntrack-rest"
	ConntrackTop    Metric = "conntrack-top"

	BalanceCPU   Metric = "balance-cpu"
	BalancePause Metric = "balance-pause"

	APIStartRequests   Metric = "api-start-requests"
	APIStartBytes      Metric = "api-start-bytes"
	APIRestRequests    Metric = "api-rest-requests"
	APIRestBytes       Metric = "api-rest-bytes"
	APIRestartRequests Metric = "api-restart-requests"
	APIRestartBytes    Metric = "api-restart-bytes"
	APIRestartLag      Metric = "api-restart-lag"

	Explain           Metric = "explain"
	ExplainNoCounters Metric = "explain-no-counters"
	Compare           Metric = "compare"

	StallRest        Metric = "stall-rest"
	StallRejected    Metric = "stall-rejected"
	RejectedReturn   Metric = "stall-rejected-return"
	StallExplain     Metric = "stall-explain"
	ExplainWide      Metric = "stall-explain-time"
	StallHits        Metric = "stall-hits"
	StallIdleClients Metric = "stall-idle-clients"
	AffinityServe    Metric = "affinity-serve"
	AffinityCPU      Metric = "affinity-cpu"
	AffinityLag      Metric = "affinity-lag"

	AffinityConnectSmall Metric = "affinity-connect-small"
	AffinityConnectHuge  Metric = "affinity-connect-huge"

	NeighbourCPU  Metric = "neighbour-cpu"
	RepairFlush   Metric = "repair-flush"
	RepairElement Metric = "repair-element"

	RepairInChurn         Metric = "repair-in-churn"
	RepairBesideNeighbour Metric = "repair-beside-neighbour"
	FlushNoticed          Metric = "flush-noticed"

	ReloadMemory        Metric = "reload-memory"
	ListenedStartMemory Metric = "listened-start-memory"

	FailedProbes Metric = "failed-probes"
	APIWrite     Metric = "api-write"
	APICreate    Metric = "api-create"
	ChurnRate    Metric = "churn-rate"
	HarnessCPU   Metric = "harness-cpu"
)

type description struct {
	metric Metric
	unit   Unit
	title  string
	// ranked is set where a ratio to upstream says something about the proxy.
	ranked bool
}

// descriptions is in the order of a report's rows.
var descriptions = []description{
	{Start, seconds, "Cold start until every Service answers", true},
	{Restart, seconds, "Restart until a missed change is live", true},
	{Add, seconds, "Endpoint added", true},
	{Remove, seconds, "Endpoint removed", true},
	{NewService, seconds, "New Service", true},
	{ChurnLag, seconds, "Lag of a change in churn", true},
	{ChurnLagTail, seconds, "Lag of a change in churn, 99th percentile", true},
	{ChurnRemove, seconds, "Endpoint removed in churn", true},
	{ChurnCPU, cores, "CPU in churn", true},
	{Memory, bytes, "Resident memory", true},
	{PeakMemory, bytes, "Peak memory with children", true},
	{StartMemory, bytes, "Resident memory after the cold start", true},
	{KernelMemory, bytes, "The kernel's memory after the cold start", true},
	{StartSwept, seconds, "Cold start and the sweep that confirms it", true},
	{Connect, seconds, "Connect time", true},
	{IdleCPU, cores, "Idle CPU", true},
	{ChangeOwnCPU, seconds, "CPU time of a change at rest, without children", true},
	{NewServiceOwnCPU, seconds, "CPU time of a new Service, without children", true},
	{ChurnOwnCPU, seconds, "CPU time of a change in churn, without children", true},
	{RollLag, seconds, "Rollout: lag of a small Service", true},
	{RollSpread, factor, "Rollout: concentration meanwhile (1 is even)", false},
	{RollSpreadAfter, factor, "Rollout: concentration afterwards", false},
	{RollStale, count, "Rollout: connections to old endpoints afterwards", false},
	{Takeover, seconds, "Takeover from upstream until a missed change is live", true},
	{TakeoverFailed, count, "Takeover: connections that failed or broke", false},
	{LockShare, share, "Lock: time held in churn", true},
	{LockRelease, seconds, "Lock: from the end of a long hold to the newest state", true},
	{LockRival, seconds, "Lock: lag beside a rival that holds it 90% of the time", true},
	{ConntrackAdd, seconds, "Full conntrack table: endpoint added", true},
	{ConntrackRemove, seconds, "Full conntrack table: endpoint removed", true},
	{ConntrackLag, seconds, "Full conntrack table: lag in churn", true},
	{ConntrackCPU, cores, "Full conntrack table: CPU in churn", true},
	{ConntrackPeak, bytes, "Full conntrack table: peak memory with children", true},
	{ConntrackRest, seconds, "Full conntrack table: worst lag at rest", false},
	{ConntrackTop, seconds, "Full conntrack table: worst lag beside `sluice top`", false},
	{BalanceCPU, cores, "Least-connection under load: CPU", false},
	{BalancePause, seconds, "Least-connection under load: time between new weights", false},
	{APIStartRequests, count, "API requests at start", false},
	{APIStartBytes, bytes, "API traffic at start", true},
	{APIRestRequests, count, "API requests a minute at rest", false},
	{APIRestBytes, bytes, "API traffic a minute at rest", true},
	{APIRestartRequests, count, "API requests after an API server restart", false},
	{APIRestartBytes, bytes, "API traffic after an API server restart", true},
	{APIRestartLag, seconds, "Lag of the first change after an API server restart", true},
	{Explain, seconds, "`sluice explain`", false},
	{ExplainNoCounters, seconds, "`sluice explain --counters=false`", false},
	{Compare, seconds, "`sluice compare` beside upstream in the same mode", false},
	{StallRest, seconds, "Stalls: worst lag at rest", false},
	{StallRejected, seconds, "Stalls: worst lag beside rejected Services", false},
	{RejectedReturn, seconds, "Stalls: until rejected Services are all back", false},
	{StallExplain, seconds, "Stalls: worst lag beside `sluice explain` of many ports", false},
	{ExplainWide, seconds, "Stalls: `sluice explain` of many ports", false},
	{StallHits, seconds, "Stalls: worst lag beside packets on a held port", false},
	{StallIdleClients, seconds, "Stalls: worst lag beside idle health clients", false},
	{AffinityServe, seconds, "Affinity: until a huge Service is served", true},
	{AffinityCPU, seconds, "Affinity: CPU time for that", true},
	{AffinityLag, seconds, "Affinity: worst lag of a small Service beside it", true},
	{AffinityConnectSmall, seconds, "Affinity: connect time with 5 endpoints", true},
	{AffinityConnectHuge, seconds, "Affinity: connect time to the huge Service", true},
	{NeighbourCPU, cores, "Repairs: CPU beside a busy neighbour", false},
	{RepairFlush, seconds, "Repairs: from a flush until every Service answers", false},
	{RepairElement, seconds, "Repairs: from a deleted element until its Service answers", false},
	{RepairInChurn, seconds, "Repairs: worst for a deleted element while a huge Service changes", false},
	{RepairBesideNeighbour, seconds, "Repairs: worst for a deleted element beside a busy neighbour", false},
	{FlushNoticed, seconds, "Repairs: worst until a flush is noticed beside a busy neighbour", false},
	{ReloadMemory, bytes, "Events: the kernel's peak memory for a neighbour's reload of a large set", true},
	{ListenedStartMemory, bytes, "Events: the kernel's peak memory for a cold start beside a listener", false},
	{FailedProbes, count, "Probes that failed on a Service with endpoints", false},
	{APIWrite, seconds, "Harness: an API write at rest, from sent to answered", false},
	{APICreate, seconds, "Harness: the API writes of a new Service and its slice", false},
	{ChurnRate, count, "Harness: slice updates a second in churn", false},
	{HarnessCPU, cores, "Harness: its own CPU in churn", false},
}

func (m Metric) describe() description {
	if i := slices.IndexFunc(descriptions, func(d description) bool { return d.metric == m }); i >= 0 {
		return descriptions[i]
	}
	return description{metric: m, unit: count, title: string(m)}
}

// Metrics lists all metrics.
func Metrics() []Metric {
	var all []Metric
	for _, d := range descriptions {
		all = append(all, d.metric)
	}
	return all
}
