package proxier

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/report"
)

const keptRepairs = 10

// state is what a family's loop has done so far. A published state never changes.
type state struct {
	unavailable string
	features    dataplane.Features
	rules       int                // adopted or committed
	commit      *reconciler.Commit // nil before the first
	committedAt time.Time
	conflicts   []report.Conflict
	closed      []report.Closed
	lastWrite   *report.Write
	backoff     *report.Backoff
	lock        *report.Lock
	repairs     []report.Repair
	repairSince time.Time // zero unless a repair is under way
}

func (f *family) state() *state { return f.published.Load() }

// publish replaces the state with a changed copy. Only the loop calls it.
func (f *family) publish(change func(*state)) {
	next := *f.state()
	change(&next)
	f.published.Store(&next)
}

// The exported methods make a family a reconciler.Observer.

func (f *family) Waiting(lock *report.Lock, next time.Duration) {
	f.metrics.Waiting(lock != nil, next)
	f.publish(func(s *state) { s.lock = lock })
}

func (f *family) Adopted(adopted dataplane.Adopted) {
	f.startProbes(adopted)
	f.publish(func(s *state) { s.rules = adopted.Rules })
}

func (f *family) Leaving(frontends []plan.Frontend) <-chan struct{} {
	return f.effects.Leaving(frontends)
}

func (f *family) Writing() (over func()) { return f.effects.Writing() }

func (f *family) Checked() { f.metrics.Checks.WithLabelValues(string(f.name)).Inc() }

func (f *family) Drifted(found []string) {
	repair := report.Repair{Time: time.Now(), Family: string(f.name), What: strings.Join(found, "; ")}
	f.logger.Info("Repairing rules that another program changed", "drift", repair.What)
	f.effects.RulesLost()
	f.proxier.takeover.Disturbed(slices.Contains(found, dataplane.RewrittenByKubeProxy))
	f.queue.repairing()
	f.metrics.Repairs.WithLabelValues(repair.Family).Inc()
	f.publish(func(s *state) {
		s.repairs = latestRepairs(append(slices.Clip(s.repairs), repair))
		s.repairSince = cmp.Or(s.repairSince, repair.Time)
	})
}

func latestRepairs(sorted []report.Repair) []report.Repair {
	return sorted[max(0, len(sorted)-keptRepairs):]
}

// Wrote puts one attempt to write into the log, the metrics and the state.
func (f *family) Wrote(r reconciler.Result) {
	size := dataplane.Total(r.Written)
	f.metrics.Attempt(r)
	if failure := r.Failure; failure != nil {
		f.logger.Error(failure.Err, "Failed to write rules",
			"cause", dataplane.CauseOf(failure.Err), "retryIn", time.Until(failure.RetryAt).Round(time.Millisecond))
		f.publish(func(s *state) {
			failures := cmp.Or(s.backoff, &report.Backoff{}).Failures + 1
			s.backoff = &report.Backoff{Failures: failures, RetryAt: failure.RetryAt, Error: failure.Err.Error()}
		})
		return
	}
	f.publish(func(s *state) {
		s.backoff = nil
		if r.Transactions > 0 && r.Kind != reconciler.Collect {
			s.lastWrite = &report.Write{Time: time.Now(), Seconds: r.Duration.Seconds(), Rules: size}
		}
	})
	if r.Transactions > 0 {
		f.logger.V(2).Info("Wrote rules", "kind", r.Kind, "rules", size, "transactions", r.Transactions,
			"took", r.Duration, "cpu", r.CPU, "lockWait", r.LockWait)
	}
	if r.Commit != nil {
		f.commit(r)
	}
}

// commit tells the world that the kernel has caught up with what was taken from the queue.
func (f *family) commit(r reconciler.Result) {
	c, before, logger, took := r.Commit, f.state(), f.logger, time.Since(r.Began)
	f.proxier.takeover.Committed(c.Plan)
	f.publish(func(s *state) {
		s.commit = c
		s.committedAt = time.Now()
		s.rules = dataplane.Total(c.Size)
		s.conflicts = conflicts(logger, c.Plan, s.conflicts)
		s.closed, s.repairSince = closed(logger, c.Plan, s.closed), time.Time{}
	})
	f.metrics.Commit(r, took, f.queue.committed(len(c.SetAside) > 0))
	if counts := c.Plan.Counts(); before.commit == nil {
		logger.Info("Rules are in place", "services", counts.Services, "endpoints", counts.Endpoints,
			"rules", dataplane.Total(c.Size), "rulesWritten", dataplane.Total(r.Written),
			"took", took.Round(time.Millisecond))
	}
	if !before.repairSince.IsZero() {
		logger.Info("The rules are repaired", "took", time.Since(before.repairSince).Round(time.Millisecond))
	}
	f.balancer.committed(r)
	// Last, since this makes the proxy ready. By then the takeover, status and metrics must know of the commit.
	f.effects.Committed(c)
}
