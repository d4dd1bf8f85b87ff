package proxier

import (
	"cmp"
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// The kinds of write.
const (
	kindRewrite  = "rewrite"
	kindWithdraw = "withdraw"
	kindCollect  = "collect"
)

// initMetrics makes each series exist from the start, so that its first
// increase shows.
func (f *family) initMetrics() {
	m := f.proxier.metrics
	for _, kind := range []string{kindRewrite, kindWithdraw, kindCollect} {
		m.Writes.WithLabelValues(f.label, kind)
	}
	for _, cause := range []iptrestore.Cause{
		iptrestore.CauseLock, iptrestore.CauseRejected, iptrestore.CauseTooLong, iptrestore.CauseTimeout, iptrestore.CauseSystem,
	} {
		m.Failures.WithLabelValues(f.label, string(cause))
	}
	m.RestoreFailures.WithLabelValues(f.label)
	m.PartialRestoreFailures.WithLabelValues(f.label)
	m.ConntrackDeleted.WithLabelValues(f.label)
	m.ConntrackDuration.WithLabelValues(f.label)
	m.ProgrammingDuration.WithLabelValues(f.label)
	m.PartialSyncDuration.WithLabelValues(f.label)
	m.Repairs.WithLabelValues(f.label)
	m.Backoff.WithLabelValues(f.label)
	m.LockWait.WithLabelValues(f.label)
	m.LockHold.WithLabelValues(f.label)
}

// lockBusy is called by the writer while it waits.
func (f *family) lockBusy(holder iptrestore.Holder, waited, next time.Duration) {
	f.proxier.metrics.Failures.WithLabelValues(f.label, string(iptrestore.CauseLock)).Inc()
	f.proxier.metrics.Backoff.WithLabelValues(f.label).Set(next.Seconds())
	f.share(func(s *shared) { s.lock = &report.Lock{WaitingSince: time.Now().Add(-waited), Holder: holder.String()} })
}

// lockFree ends what lockBusy began.
func (f *family) lockFree() {
	f.proxier.metrics.Backoff.WithLabelValues(f.label).Set(f.writer.Backoff().Seconds())
	f.share(func(s *shared) { s.lock = nil })
}

// record puts one attempt to write into the log, the metrics and the status.
func (f *family) record(ctx context.Context, kind string, result iptrestore.Result, err error) {
	if ctx.Err() != nil {
		return
	}
	m, logger := f.proxier.metrics, klog.FromContext(ctx)
	f.lockFree()
	m.Failures.WithLabelValues(f.label, string(iptrestore.CauseTooLong)).Add(float64(result.TooLong))
	if result.LockHold > 0 {
		m.LockWait.WithLabelValues(f.label).Observe(result.LockWait.Seconds())
		m.LockHold.WithLabelValues(f.label).Observe(result.LockHold.Seconds())
	}
	if result.Restores > 0 {
		m.RestoreDuration.WithLabelValues(f.label).Observe(result.Duration.Seconds())
	}
	if err != nil {
		f.recordFailure(logger, err, result.RetryAt)
		return
	}
	size := result.Rules[rules.NAT] + result.Rules[rules.Filter]
	f.share(func(s *shared) {
		if s.backoff = nil; result.Restores > 0 && kind != kindCollect {
			s.lastWrite = &report.Write{Time: time.Now(), Seconds: result.Duration.Seconds(), Rules: size}
		}
	})
	if result.Restores > 0 {
		m.Writes.WithLabelValues(f.label, kind).Inc()
		m.BatchRules.WithLabelValues(f.label).Observe(float64(size))
		logger.V(2).Info("Wrote rules", "kind", kind, "chains", result.Chains, "rules", size, "restores", result.Restores,
			"took", result.Duration, "cpu", result.CPU, "lockWait", result.LockWait)
	}
}

func (f *family) recordFailure(logger klog.Logger, err error, retryAt time.Time) {
	m, cause := f.proxier.metrics, cmp.Or(iptrestore.CauseOf(err), iptrestore.CauseSystem)
	m.Failures.WithLabelValues(f.label, string(cause)).Inc()
	m.RestoreFailures.WithLabelValues(f.label).Inc()
	if !f.staged.full {
		m.PartialRestoreFailures.WithLabelValues(f.label).Inc()
	}
	logger.Error(err, "Failed to write rules", "cause", cause, "retryIn", time.Until(retryAt).Round(time.Millisecond))
	f.share(func(s *shared) {
		backoff := report.Backoff{Failures: 1, RetryAt: retryAt, Error: err.Error()}
		if s.backoff != nil {
			backoff.Failures += s.backoff.Failures
		}
		s.backoff = &backoff
	})
}

// publish tells the world that the kernel has caught up with what was taken
// from the queue.
func (f *family) publish(ctx context.Context, result iptrestore.Result, start time.Time) {
	p, m, counts, now := f.proxier, f.proxier.metrics, f.rules.Counts(), time.Now()
	took := now.Sub(start) - result.LockWait
	m.SyncDuration.WithLabelValues(f.label).Observe(took.Seconds())
	if f.staged.full {
		m.FullSyncDuration.WithLabelValues(f.label).Observe(took.Seconds())
	} else {
		m.PartialSyncDuration.WithLabelValues(f.label).Observe(took.Seconds())
	}
	m.LastSync.WithLabelValues(f.label).SetToCurrentTime()
	m.NoLocalEndpoints.WithLabelValues("internal", f.label).Set(float64(counts.NoLocalInternal))
	m.NoLocalEndpoints.WithLabelValues("external", f.label).Set(float64(counts.NoLocalExternal))
	total := 0
	for _, table := range []string{rules.NAT, rules.Filter} {
		total += f.writer.RuleCount(table)
		m.Rules.WithLabelValues(table, f.label).Set(float64(f.writer.RuleCount(table)))
		m.RulesWritten.WithLabelValues(table, f.label).Set(float64(result.Rules[table]))
	}

	p.mu.Lock()
	s, triggers, first := &f.shared, f.queue.taken.triggers, !f.shared.synced
	s.synced, s.lastSync, s.counts, s.ruleCount, f.queue.taken = true, now, counts, total, tally{}
	p.publishPending()
	p.mu.Unlock()

	for _, trigger := range triggers {
		m.ProgrammingDuration.WithLabelValues(f.label).Observe(max(0, now.Sub(time.Unix(0, trigger)).Seconds()))
	}
	if first {
		klog.FromContext(ctx).Info("Rules are in place", "services", counts.Services, "endpoints", counts.Endpoints,
			"rules", total, "chainsWritten", result.Chains, "took", took.Round(time.Millisecond))
	}
}
