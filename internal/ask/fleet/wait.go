package fleet

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// retryRate bounds, for all nodes together, the questions a second that
	// follow each node's first.
	retryRate = 500
	// refindPeriod paces the search for the new pod of a node that does not answer.
	refindPeriod = 2 * time.Second
)

// retryPace is how often one node is asked again.
var retryPace = wait.Backoff{
	Duration: 50 * time.Millisecond, Factor: 1.5, Jitter: 0.2, Cap: 2 * time.Second, Steps: math.MaxInt32,
}

// WaitOptions say what to wait for.
type WaitOptions struct {
	Service types.NamespacedName
	// Deleted waits until the Service is gone, first from the API server.
	Deleted bool
	Timeout time.Duration
	// SkipUnknown leaves out the nodes whose proxy cannot tell, and
	// SkipNotReady those whose Node is not Ready.
	SkipUnknown, SkipNotReady bool
}

// standing is where one node is in a wait.
type standing int

const (
	lagging standing = iota
	confirmed
	unknown
	skipped
)

type verdict struct {
	standing standing
	reason   string
}

// waiter is one wait for all nodes.
type waiter struct {
	*Client
	WaitOptions
	target  *target
	retries flowcontrol.RateLimiter
}

// Wait returns once every selected node has the Service's present state in its
// kernel or is known to be unable to tell, or else when the time is up.
func (c *Client) Wait(ctx context.Context, options WaitOptions) (result.Rollout, error) {
	start := time.Now()
	bounded, cancel := context.WithTimeout(ctx, options.Timeout)
	defer cancel()
	w := &waiter{
		Client: c, WaitOptions: options, retries: flowcontrol.NewTokenBucketRateLimiter(retryRate, retryRate/10),
	}
	if err := w.aim(bounded); err != nil {
		return result.Rollout{}, err
	}
	nodes, err := c.findAll(bounded)
	if err != nil {
		return result.Rollout{}, err
	}

	verdicts := make([]verdict, len(nodes))
	done := c.progress(len(nodes))
	group, running := errgroup.WithContext(bounded)
	for i, n := range nodes {
		group.Go(func() (err error) {
			verdicts[i], err = w.follow(running, n)
			if verdicts[i].standing != lagging {
				done()
			}
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return result.Rollout{}, err
	}

	r := result.Rollout{
		Service: options.Service.String(), Deleted: options.Deleted,
		ReadyEndpoints: w.target.readyEndpoints, Seconds: time.Since(start).Seconds(),
	}
	lists := map[standing]*[]result.Straggler{lagging: &r.Lagging, unknown: &r.Unknown, skipped: &r.Skipped}
	for i, v := range verdicts {
		if v.standing == confirmed {
			r.Confirmed++
		} else {
			*lists[v.standing] = append(*lists[v.standing], result.Straggler{Node: nodes[i].name, Reason: v.reason})
		}
	}
	return r, nil
}

// StillThereError says that a Service outlasted the wait for its deletion.
type StillThereError struct {
	Service types.NamespacedName
}

func (e StillThereError) Error() string {
	return fmt.Sprintf("the API server still has Service %s; was it deleted, and does a finalizer hold it?", e.Service)
}

// aim fixes the state to wait for.
func (w *waiter) aim(ctx context.Context) (err error) {
	for pace, seen := retryPace, false; ; seen = true {
		w.target, err = w.newTarget(ctx, w.Service)
		switch {
		case seen && ctx.Err() != nil:
			return StillThereError{w.Service}
		case err != nil:
			return err
		case w.Deleted && w.target.service != nil:
			budget.Sleep(ctx, pace.Step())
		case w.Deleted:
			return nil
		case w.target.service == nil:
			return fmt.Errorf("%w: there is no Service %s; to wait for its rules to go, use --for=delete",
				ErrNotAService, w.Service)
		case whyNoRules(w.target.service) != "":
			return fmt.Errorf("%w: Service %s %s, and gets no rules", ErrNotAService, w.Service,
				whyNoRules(w.target.service))
		default:
			return nil
		}
	}
}

// follow asks one node until it no longer lags, or ctx ends.
func (w *waiter) follow(ctx context.Context, n *node) (verdict, error) {
	last, pace, found := verdict{lagging, "no answer before the timeout"}, retryPace, time.Now()
	for {
		v, answered, err := w.check(ctx, n)
		if err != nil || v.standing != lagging {
			return v, err
		}
		if ctx.Err() != nil {
			return last, nil //nolint:nilerr // v would only say that the time is up.
		}
		last = v
		budget.Sleep(ctx, pace.Step())
		if w.retries.Wait(ctx) != nil {
			<-ctx.Done()     // The limiter gives up early if its next turn would be too late.
			return last, nil //nolint:nilerr // A node that lags to the end is a result.
		}
		if !answered && time.Since(found) > refindPeriod {
			n = w.refind(ctx, n)
			if n == nil {
				return verdict{skipped, "it has left the cluster or the selection"}, nil
			}
			found = time.Now()
		}
	}
}

// refind returns the node as it is now, or nil if it is gone. After an error it
// returns the node as it was.
func (w *waiter) refind(ctx context.Context, n *node) *node {
	if w.slots.Acquire(ctx, 1) != nil {
		return n
	}
	defer w.slots.Release(1)
	switch nodes, err := w.find(ctx, n.name); {
	case err != nil:
		return n
	case len(nodes) == 0:
		return nil
	default:
		return nodes[0]
	}
}

// check asks a node once. Its error ends the whole wait.
func (w *waiter) check(ctx context.Context, n *node) (v verdict, answered bool, err error) {
	if n.exempt != "" {
		return verdict{skipped, n.exempt}, false, nil
	}
	if w.SkipNotReady && !n.ready {
		return verdict{skipped, notReady}, false, nil
	}
	reason := n.fault()
	if reason == "" {
		var uid types.UID
		if w.target.service != nil {
			uid = w.target.service.UID
		}
		a, err := w.ask(ctx, n.pods[0], uid)
		if err == nil {
			return w.judge(ctx, a), true, nil
		}
		if denial := denied(err); denial != nil {
			return verdict{}, false, denial
		}
		reason = err.Error()
	}
	if !n.ready {
		reason = notReady + "; " + reason
	}
	return verdict{lagging, reason}, false, nil
}

func (w *waiter) judge(ctx context.Context, a answer) verdict {
	if reason := a.whyUnknown(); reason != "" {
		if w.SkipUnknown {
			return verdict{skipped, reason}
		}
		return verdict{unknown, reason}
	}
	if reason := w.target.missingFrom(ctx, a); reason != "" {
		return verdict{lagging, strings.Join(append([]string{reason}, a.Faults()...), "; ")}
	}
	return verdict{standing: confirmed}
}

// whyUnknown is empty for a proxy that says what it has committed.
func (a answer) whyUnknown() string {
	switch {
	case a.proxy == result.ProxyUpstream:
		return "it runs kube-proxy, which does not tell what it has written"
	case !a.publishes:
		return "its Sluice is too old to tell what it has written"
	case a.Source == report.SourceManifests:
		return "its Sluice follows manifests, not the API server"
	}
	return ""
}

// missingFrom says what a node lacks of the target, or is empty.
func (t *target) missingFrom(ctx context.Context, a answer) string {
	switch {
	case !a.Synced:
		return "it has not written its first rules"
	case a.Quarantined:
		return "its kernel rejects the Service's rules"
	case slices.Contains(a.Troubles, result.TroubleRepair), slices.Contains(a.Troubles, result.TroubleOtherProxy):
		return "another program has changed its rules, or may do so"
	}
	if t.service != nil {
		for _, family := range t.service.Spec.IPFamilies {
			if !slices.Contains(a.Families, string(family)) {
				return "it does not serve " + string(family)
			}
		}
	}
	for _, kind := range []struct {
		name      string
		goal      *goal
		committed uint64
	}{{"the Service", t.services, a.Committed.Services}, {"the endpoints", t.slices, a.Committed.EndpointSlices}} {
		if kind.goal == nil {
			continue
		}
		switch reached, err := kind.goal.reachedAt(ctx, kind.committed); {
		case err != nil:
			return err.Error()
		case !reached:
			return "it lacks the last change to " + kind.name
		}
	}
	return ""
}
