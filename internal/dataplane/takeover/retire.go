package takeover

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

const (
	surveyPeriod = 5 * time.Minute
	drainPeriod  = time.Second
)

// repeats is the share of the time for a task that repeats.
var repeats = &budget.Budget{Share: 0.1}

func newBackoff() wait.Backoff {
	return wait.Backoff{Duration: time.Second, Factor: 2, Cap: surveyPeriod, Steps: math.MaxInt}
}

// retireLoop reports leftovers, and removes those that are due.
func (t *Takeover) retireLoop(ctx context.Context) {
	retry := newBackoff()
	for {
		start := time.Now()
		complete := t.survey(ctx)
		rest, period := repeats.Rest(time.Since(start)), surveyPeriod
		if err := t.retireDue(ctx, complete); err == nil {
			retry = newBackoff()
		} else if ctx.Err() == nil {
			period = retry.Step()
			klog.FromContext(ctx).Error(err, "Cannot retire leftover Service rules", "retryIn", period)
		}
		// Until every family has been written, the next call may be for its leftovers.
		if len(t.committedPlans()) < len(ipfamily.All()) {
			rest = 0
		}
		if !sleep(ctx, rest, nil) || !sleep(ctx, period, t.surveyAgain) {
			return
		}
	}
}

// survey reports whether it could look everywhere.
func (t *Takeover) survey(ctx context.Context) (complete bool) {
	logger := klog.FromContext(ctx)
	t.mu.Lock()
	inUse := InUse{Backend: t.config.Backend, IPVS: t.drainDue}
	t.mu.Unlock()
	found, err := Leftovers(ctx, inUse)
	if err != nil {
		logger.V(2).Info("Could not look everywhere for leftover rules", "err", err)
	}
	t.mu.Lock()
	known := t.leftovers
	t.leftovers = found
	retiring := t.config.Retire && t.other == nil && (len(t.plans) == 0 || t.due[ipfamily.IPv4] || t.due[ipfamily.IPv6])
	t.mu.Unlock()
	for _, l := range found {
		switch {
		case slices.Contains(known, l):
		case retiring:
			logger.Info("Found leftover Service rules, to be retired once Sluice's own are in", "where", l.Where)
		default:
			logger.Error(nil, "Found leftover Service rules, which still steer traffic and are not kept up to date",
				"where", l.Where, "remedy", l.Remedy)
		}
	}
	return err == nil
}

func (t *Takeover) retireDue(ctx context.Context, surveyed bool) error {
	var failures []error
	for _, family := range ipfamily.All() {
		t.mu.Lock()
		due, some := t.due[family] && t.other == nil, len(t.leftovers) > 0 || !surveyed
		t.mu.Unlock()
		// The last look may be seconds old, and a running proxy's rules must stay.
		if !due || some && t.look(ctx, false) {
			continue
		}
		var err error
		if some {
			err = t.retire(ctx, family)
		}
		if err == nil {
			err = t.retireFirewalls(ctx, t.committedPlans()[family].Node.Policy)
		}
		failures = append(failures, err)
		t.mu.Lock()
		t.due[family], t.untried[family] = err != nil, false
		t.mu.Unlock()
	}
	return errors.Join(failures...)
}

func (t *Takeover) retire(ctx context.Context, family ipfamily.Family) error {
	found, failure := findLeftovers(ctx, t.config.Backend, family)
	for _, l := range found {
		if err := l.retire(ctx, t.firewallIn(ctx)); err != nil {
			failure = errors.Join(failure, fmt.Errorf("%s: %w", l.Where, err))
			continue
		}
		klog.FromContext(ctx).Info("Retired leftover Service rules", "where", l.Where)
		t.mu.Lock()
		t.leftovers = slices.DeleteFunc(slices.Clone(t.leftovers), func(other report.Leftover) bool {
			return other == l.Leftover
		})
		t.mu.Unlock()
	}
	if len(found) > 0 {
		t.config.OnRetired(family)
	}
	return failure
}

func (t *Takeover) drainLoop(ctx context.Context) {
	retry := newBackoff()
	for period := surveyPeriod; sleep(ctx, period, t.drainAgain); {
		start := time.Now()
		switch more, err := t.drainStep(ctx); {
		case err != nil && ctx.Err() == nil:
			period = retry.Step()
			klog.FromContext(ctx).Error(err, "Cannot drain IPVS", "retryIn", period)
		case more:
			retry, period = newBackoff(), min(max(drainPeriod, repeats.Rest(time.Since(start))), lookPeriod)
		default:
			period = surveyPeriod
		}
	}
}

// drainStep reports whether it should be called again soon.
func (t *Takeover) drainStep(ctx context.Context) (more bool, err error) {
	t.mu.Lock()
	due, before := t.drainDue && t.other == nil && len(t.plans) > 0, t.drain
	t.mu.Unlock()
	if !due || ipvs.Present() && t.look(ctx, false) {
		return false, nil // The first commit wakes the loop, and so does the other's leaving.
	}
	left, err := t.config.Drain.Step(t.committedPlans())
	if err != nil {
		return true, err
	}
	logger := klog.FromContext(ctx)
	if left != nil && before == nil {
		logger.Info("Draining IPVS, which keeps only its open connections", "virtualServices", left.VirtualServices,
			"connections", left.Connections, "until", left.Until)
	}
	if left != nil && left.VirtualServices+left.Addresses == 0 {
		for _, family := range ipfamily.All() {
			err = errors.Join(err, inEachBackend(ctx, family, func(kernel *iptrestore.Kernel) error {
				return remove(ctx, kernel, ipvsChains())
			}))
		}
		if err != nil {
			return true, err
		}
		if err := ipvs.RemoveRest(); err != nil {
			logger.Error(err, "Some of the ipvs mode's state stays until the next reboot; it steers nothing")
		}
		logger.Info("IPVS is drained and removed")
		left = nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drain, t.drainDue = left, left != nil
	return left != nil, nil
}
