package metrics

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Writes records what one IP family's data plane does.
type Writes struct {
	*Metrics
	family      string
	nftables    bool // kube-proxy has other names for some metrics in that mode
	quarantined []report.Quarantine
}

// ForFamily makes each of a family's series exist, so that its first increase shows.
func (m *Metrics) ForFamily(family ipfamily.Family, nftables bool) *Writes {
	label := string(family)
	for _, kind := range []reconciler.Kind{
		reconciler.Rewrite, reconciler.Withdraw, reconciler.Reweigh, reconciler.Collect,
	} {
		m.Writes.WithLabelValues(label, string(kind))
	}
	for _, cause := range []string{"lock", "rejected", "too_long", "timeout", "system"} {
		m.Failures.WithLabelValues(label, cause)
	}
	failures := []*metrics.CounterVec{m.RestoreFailures, m.PartialRestoreFailures}
	if nftables {
		failures = []*metrics.CounterVec{m.SyncFailures, m.CleanupFailures}
	}
	for _, counter := range append(failures, m.ConntrackDeleted, m.Checks, m.Repairs) {
		counter.WithLabelValues(label)
	}
	for _, histogram := range []*metrics.HistogramVec{
		m.ConntrackDuration, m.ProgrammingDuration, m.PartialSyncDuration, m.LockWait, m.LockHold,
	} {
		histogram.WithLabelValues(label)
	}
	m.Backoff.WithLabelValues(label)
	return &Writes{Metrics: m, family: label, nftables: nftables}
}

// Waiting records the current step of a backoff, which a busy lock may be the cause of.
func (w *Writes) Waiting(forLock bool, step time.Duration) {
	if forLock {
		w.Failures.WithLabelValues(w.family, "lock").Inc()
	}
	w.Backoff.WithLabelValues(w.family).Set(step.Seconds())
}

// ConntrackPass records a pass over the conntrack table. It may be called from any goroutine.
func (w *Writes) ConntrackPass(deleted int, took time.Duration, _ error) {
	w.ConntrackDeleted.WithLabelValues(w.family).Add(float64(deleted))
	w.ConntrackDuration.WithLabelValues(w.family).Observe(took.Seconds())
}

// Attempt records a write, whether it worked or not.
func (w *Writes) Attempt(r reconciler.Result) {
	w.Failures.WithLabelValues(w.family, "too_long").Add(float64(r.TooLong))
	if r.LockHold > 0 {
		w.LockWait.WithLabelValues(w.family).Observe(r.LockWait.Seconds())
		w.LockHold.WithLabelValues(w.family).Observe(r.LockHold.Seconds())
	}
	if r.Transactions > 0 {
		w.RestoreDuration.WithLabelValues(w.family).Observe(r.Duration.Seconds())
	}
	if r.Kind != reconciler.Collect {
		w.Waiting(false, cmp.Or(r.Failure, &reconciler.Failure{}).Backoff)
	}
	switch {
	case r.Failure != nil:
		w.failed(r)
	case r.Transactions > 0:
		w.Writes.WithLabelValues(w.family, string(r.Kind)).Inc()
		w.BatchRules.WithLabelValues(w.family).Observe(float64(dataplane.Total(r.Written)))
	}
}

func (w *Writes) failed(r reconciler.Result) {
	w.Failures.WithLabelValues(w.family, string(dataplane.CauseOf(r.Failure.Err))).Inc()
	switch {
	case w.nftables && r.Kind == reconciler.Collect:
		w.CleanupFailures.WithLabelValues(w.family).Inc()
	case w.nftables:
		w.SyncFailures.WithLabelValues(w.family).Inc()
	default:
		w.RestoreFailures.WithLabelValues(w.family).Inc()
		if !r.Full {
			w.PartialRestoreFailures.WithLabelValues(w.family).Inc()
		}
	}
}

// Commit records a write with a Commit. triggers has the times, in Unix
// nanoseconds, of the changes behind it.
func (w *Writes) Commit(r reconciler.Result, took time.Duration, triggers []int64) {
	w.SyncDuration.WithLabelValues(w.family).Observe(took.Seconds())
	if r.Full {
		w.FullSyncDuration.WithLabelValues(w.family).Observe(took.Seconds())
	} else {
		w.PartialSyncDuration.WithLabelValues(w.family).Observe(took.Seconds())
	}
	w.LastSync.WithLabelValues(w.family).SetToCurrentTime()
	counts := r.Commit.Plan.Counts()
	w.NoLocalEndpoints.WithLabelValues("internal", w.family).Set(float64(counts.NoLocalInternal))
	w.NoLocalEndpoints.WithLabelValues("external", w.family).Set(float64(counts.NoLocalExternal))
	for table, size := range r.Commit.Size {
		w.Rules.WithLabelValues(table, w.family).Set(float64(size))
		w.RulesWritten.WithLabelValues(table, w.family).Set(float64(r.Written[table]))
	}
	for _, trigger := range triggers {
		w.ProgrammingDuration.WithLabelValues(w.family).Observe(max(0, time.Since(time.Unix(0, trigger)).Seconds()))
	}
	for _, old := range w.quarantined {
		same := func(q report.Quarantine) bool { return q.Service == old.Service }
		if !slices.ContainsFunc(r.Commit.Quarantined, same) {
			w.Quarantined.DeleteLabelValues(w.family, old.Service)
		}
	}
	w.quarantined = r.Commit.Quarantined
	for _, q := range w.quarantined {
		w.Quarantined.WithLabelValues(w.family, q.Service).Set(1)
	}
}
