package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/ask/text"
)

// maxRounds bounds the passes over the nodes that joined during the pass before.
const maxRounds = 5

// SwapOptions say which nodes move, and where.
type SwapOptions struct {
	// DaemonSet is the name of kube-proxy's.
	DaemonSet string
	// Image is Sluice's. Without one, the swap is undone.
	Image string
	// Only, like Options.NodeSelector, moves only some nodes, and leaves the swap open.
	Only []string
	// Accept names the findings that do not stop it.
	Accept   []string
	MaxBatch int
	// Timeout bounds each wait for a node.
	Timeout time.Duration
	DryRun  bool
	// Log gets the plan and the progress.
	Log *text.Printer
	// Confirm is called before the first change. Its error ends the swap.
	Confirm func(context.Context) error
}

// swap is one run of Swap.
//
// It works on kube-proxy's own DaemonSet, under the strategy OnDelete: a node moves
// when its pod is deleted, and gets whatever the template then says. The template is
// Sluice's only for the moments in which a batch's pods are made. So no node that
// joins gets a proxy that was not checked there, and a swap may rest at any point.
type swap struct {
	*Client // It sees only the DaemonSet's pods, on all nodes.
	SwapOptions
	*daemonSet
	selector labels.Selector
	// sluice is the template that nodes move to, and stamp what marks a pod of it that has passed its checks.
	sluice corev1.PodTemplateSpec
	stamp  string
	// lastBatch names the nodes that this run has most recently moved to Sluice.
	lastBatch []string
	result    result.Swap
}

// Swap moves nodes from kube-proxy to Sluice, or back. An error means that it has
// changed nothing; a later failure is in the result.
func (c *Client) Swap(ctx context.Context, options SwapOptions) (result.Swap, error) {
	s, members, err := c.planSwap(ctx, options)
	if err != nil {
		return result.Swap{}, err
	}
	s.Log.SwapPlan(s.result)
	switch {
	case s.DryRun:
		err = s.rehearse(ctx, members)
	case s.atGoal(members):
	default:
		s.Log.Findings(s.result.Findings)
		err = stoppedBy(s.result.Findings)
		if err != nil {
			break
		}
		if err := s.Confirm(ctx); err != nil {
			return result.Swap{}, err
		}
		err = s.run(ctx)
		err = errors.Join(err, s.conclude(context.WithoutCancel(ctx), err))
	}
	if err != nil {
		s.result.Failure = err.Error()
	}
	s.result.Open = s.open()
	return s.result, nil
}

func (s *swap) undoing() bool { return s.Image == "" }

// partial reports whether only some nodes are to move.
func (s *swap) partial() bool { return len(s.Only) > 0 || !s.selector.Empty() }

// atGoal reports whether there is nothing to change.
func (s *swap) atGoal(members []member) bool {
	if s.undoing() {
		return len(s.due(members)) == 0 && !s.recorded()
	}
	return s.record.Finished || len(s.due(members)) == 0 && s.partial() && s.record.Parked == nil
}

// run moves the nodes that are due, and then those that have joined meanwhile.
func (s *swap) run(ctx context.Context) error {
	// An earlier run may have been killed with Sluice's template in place, and its visitors on the nodes.
	// The pods that it has deleted must still get that template: it may be an undo's change of data plane.
	if s.record.Parked != nil {
		if _, err := s.surveyAtRest(ctx); err != nil {
			return err
		}
	}
	if err := cmp.Or(s.park(ctx), s.sweep(ctx)); err != nil {
		return err
	}
	move := s.forward
	if s.undoing() {
		move = s.back
	}
	for range maxRounds {
		members, err := s.surveyAtRest(ctx)
		due := s.due(members)
		if err != nil || len(due) == 0 {
			return err
		}
		done := 0
		for _, batch := range s.batches(due) {
			s.Log.Line()
			s.Log.Line(text.Bold("%s", text.Names(batch)), text.Dim(" (%d of %d done)", done, len(due)))
			if err := move(ctx, batch); err != nil {
				return err
			}
			done += len(batch)
		}
	}
	return errors.New("nodes keep joining or losing their pod; run this again")
}

// batches splits nodes into groups of 1, 2, 4 and so on, up to MaxBatch.
func (s *swap) batches(nodes []string) [][]string {
	batches := [][]string{}
	for size := 1; len(nodes) > 0; size = min(2*size, s.MaxBatch) {
		n := min(size, len(nodes))
		batches, nodes = append(batches, nodes[:n]), nodes[n:]
	}
	return batches
}

func (s *swap) say(format string, args ...any) { s.Log.Line(text.Plain("  "+format, args...)) }

// forward moves a batch to Sluice, or leaves all of it on kube-proxy.
func (s *swap) forward(ctx context.Context, names []string) error {
	batch, err := s.members(ctx, names)
	if unchecked := filter(batch, func(m member) bool { return m.sluice }); err == nil && len(unchecked) > 0 {
		s.say("%s: Sluice has not passed its checks with this template, so kube-proxy comes back first",
			text.Names(namesOf(unchecked)))
		err = s.revert(ctx, unchecked)
		if err == nil {
			batch, err = s.members(ctx, names)
		}
	}
	if err != nil || len(batch) == 0 {
		return err
	}
	s.say("running compare and doctor, and dialling the Services")
	inspections, leave, err := s.inspect(ctx, batch)
	defer leave()
	if err != nil {
		return err
	}
	earlier, err := s.members(ctx, s.lastBatch)
	if err != nil {
		return err
	}
	known := len(s.result.Findings)
	s.collect(append(s.relapses(earlier), inspections...))
	s.Log.Findings(s.result.Findings[known:])
	if err := stoppedBy(s.result.Findings); err != nil {
		return err
	}

	s.say("starting Sluice")
	err = s.replace(ctx, batch, s.sluice)
	if err == nil {
		err = s.verify(ctx, inspections)
	}
	switch {
	case err == nil:
		s.lastBatch = namesOf(batch)
		s.result.Moved = append(s.result.Moved, s.lastBatch...)
		return nil
	case errors.Is(err, errChanged):
		return err
	}
	return errors.Join(cmp.Or(interrupted(ctx), err), s.putBack(context.WithoutCancel(ctx), batch))
}

// putBack returns those of a batch to kube-proxy that have lost their pod.
func (s *swap) putBack(ctx context.Context, batch []member) error {
	now, err := s.members(ctx, namesOf(batch))
	touched := filter(now, func(m member) bool {
		return m.pod().leaving || !slices.ContainsFunc(batch, func(was member) bool { return was.has(m.pod()) })
	})
	if err == nil && len(touched) > 0 {
		s.Log.Line(text.Warn("  putting the batch back"))
		s.Timeout = max(s.Timeout, time.Minute) // Too short a one may be what has failed.
		err = s.revert(ctx, touched)
	}
	if err != nil {
		return fmt.Errorf("and the batch could not be put back: %w", err)
	}
	s.result.PutBack = namesOf(touched)
	return nil
}

// back moves a batch to kube-proxy.
func (s *swap) back(ctx context.Context, names []string) error {
	batch, err := s.members(ctx, names)
	if err == nil {
		err = s.revert(ctx, batch)
	}
	if err == nil {
		s.result.Moved = append(s.result.Moved, namesOf(batch)...)
	}
	return err
}

func interrupted(ctx context.Context) error {
	if ctx.Err() != nil {
		return errors.New("interrupted; run this again to go on")
	}
	return nil
}

// conclude leaves the DaemonSet at rest. It gets its own strategy back once all nodes have one proxy.
func (s *swap) conclude(ctx context.Context, failure error) error {
	members, err := s.survey(ctx)
	switch {
	case errors.Is(failure, errChanged):
		return nil
	case err != nil:
		return errors.Join(err, s.park(ctx))
	case s.undoing() && failure == nil && !s.partial():
		// A node that is down cannot be waited for. It gets kube-proxy when it returns.
		return cmp.Or(s.restore(ctx), s.deletePods(ctx, filter(members, func(m member) bool { return m.sluice })))
	case s.result.OnSluice == 0:
		return s.restore(ctx)
	case failure != nil || s.partial():
		return s.park(ctx)
	}
	left := filter(members, func(m member) bool { return !m.ready && !s.passed(m) })
	if len(left) > 0 && !slices.Contains(s.Accept, notReadyFinding) {
		return errors.Join(fmt.Errorf("not Ready, and so not moved: %s\nRun this again later, or give --accept=%s to "+
			"let them start Sluice unchecked", text.Names(namesOf(left)), notReadyFinding), s.park(ctx))
	}
	return s.finish(ctx, s.sluice)
}

// rehearse runs the checks that come before each node's turn.
func (s *swap) rehearse(ctx context.Context, members []member) error {
	due := s.due(members)
	members = filter(members, func(m member) bool { return !m.sluice && slices.Contains(due, m.name) })
	done := 0
	for batch := range slices.Chunk(members, s.MaxBatch) {
		done += len(batch)
		s.say("running compare and doctor on %s (%d of %d)", text.Names(namesOf(batch)), done, len(members))
		inspections, leave, err := s.inspect(ctx, batch)
		leave()
		if err != nil {
			return err
		}
		s.collect(inspections)
	}
	s.Log.Findings(s.result.Findings)
	return stoppedBy(s.result.Findings)
}
