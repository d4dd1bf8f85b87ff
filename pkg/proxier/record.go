package proxier

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/pkg/report"
)

const keptRepairs = 10

// state is what a family's loop has done so far. A published state never changes.
type state struct {
	unavailable string
	features    dataplane.Features
	rules       int               // adopted or committed
	commit      *dataplane.Commit // nil before the first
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

func (f *family) lockChanged(wait *report.Lock, next time.Duration) {
	f.metrics.Waiting(wait != nil, next)
	if wait != f.state().lock {
		f.publish(func(s *state) { s.lock = wait })
	}
}

// adopt looks at what an earlier proxy left. The first write reports a failure.
func (f *family) adopt(ctx context.Context) {
	adopted, err := f.plane.Adopt(ctx)
	if err != nil {
		return
	}
	f.queue.adopted = adopted
	f.publish(func(s *state) { s.rules = adopted.Rules })
	if len(adopted.Endpoints) > 0 {
		klog.FromContext(ctx).Info("Taking over the rules of an earlier proxy", "frontends", len(adopted.Endpoints), "rules", adopted.Rules)
	}
}

// check looks for other programs' changes to the rules. The next write repairs them.
func (f *family) check(ctx context.Context, suspicious bool) {
	logger := klog.FromContext(ctx)
	found, err := f.plane.Check(ctx, suspicious)
	f.metrics.Checks.WithLabelValues(string(f.name)).Inc()
	if err != nil && !f.checkFailed && ctx.Err() == nil {
		logger.Error(err, "Cannot compare the rules with the kernel's")
	}
	if f.checkFailed = err != nil; len(found) == 0 {
		return
	}
	repair := report.Repair{Time: time.Now(), Family: string(f.name), What: strings.Join(found, "; ")}
	logger.Info("Repairing rules that another program changed", "drift", repair.What)
	f.effects.RulesLost()
	f.proxier.takeover.Disturbed(slices.Contains(found, dataplane.RewrittenByKubeProxy))
	f.queue.repairing()
	f.metrics.Repairs.WithLabelValues(repair.Family).Inc()
	f.publish(func(s *state) {
		s.repairs, s.repairSince = latestRepairs(append(slices.Clip(s.repairs), repair)), cmp.Or(s.repairSince, repair.Time)
	})
}

func latestRepairs(sorted []report.Repair) []report.Repair {
	return sorted[max(0, len(sorted)-keptRepairs):]
}

// record puts one attempt to write into the log, the metrics and the state.
func (f *family) record(ctx context.Context, r dataplane.Result, start time.Time) {
	if r.Kind == "" || r.Failure != nil && ctx.Err() != nil {
		return
	}
	logger, size := klog.FromContext(ctx), dataplane.Total(r.Written)
	f.metrics.Attempt(r)
	if failure := r.Failure; failure != nil {
		logger.Error(failure.Err, "Failed to write rules", "cause", failure.Cause, "retryIn", time.Until(failure.RetryAt).Round(time.Millisecond))
		f.publish(func(s *state) {
			s.backoff = &report.Backoff{Failures: cmp.Or(s.backoff, &report.Backoff{}).Failures + 1, RetryAt: failure.RetryAt, Error: failure.Err.Error()}
		})
		return
	}
	f.publish(func(s *state) {
		if s.backoff = nil; r.Transactions > 0 && r.Kind != dataplane.Collect {
			s.lastWrite = &report.Write{Time: time.Now(), Seconds: r.Duration.Seconds(), Rules: size}
		}
	})
	if r.Transactions > 0 {
		logger.V(2).Info("Wrote rules", "kind", r.Kind, "rules", size, "transactions", r.Transactions, "took", r.Duration, "cpu", r.CPU, "lockWait", r.LockWait)
	}
	if r.Commit != nil {
		f.commit(logger, r, time.Since(start)-r.LockWait)
	}
}

// commit tells the world that the kernel has caught up with what was taken from the queue.
func (f *family) commit(logger klog.Logger, r dataplane.Result, took time.Duration) {
	c, before := r.Commit, f.state()
	f.proxier.takeover.Committed(c.Plan)
	f.publish(func(s *state) {
		s.commit, s.committedAt, s.rules, s.conflicts = c, time.Now(), dataplane.Total(c.Size), conflicts(logger, c.Plan, s.conflicts)
		s.closed, s.repairSince = closed(logger, c.Plan, s.closed), time.Time{}
	})
	f.metrics.Commit(r, took, f.queue.committed(len(c.SetAside) > 0))
	if counts := c.Plan.Counts(); before.commit == nil {
		logger.Info("Rules are in place", "services", counts.Services, "endpoints", counts.Endpoints,
			"rules", dataplane.Total(c.Size), "rulesWritten", dataplane.Total(r.Written), "took", took.Round(time.Millisecond))
	}
	if !before.repairSince.IsZero() {
		logger.Info("The rules are repaired", "took", time.Since(before.repairSince).Round(time.Millisecond))
	}
	// Last, since this makes the proxy ready. By then the takeover, status and metrics must know of the commit.
	f.effects.Committed(c)
}
