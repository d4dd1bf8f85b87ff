package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/internal/ask/checkup"
	"github.com/sluice/sluice/internal/ask/result"
)

const (
	// maxExecs is low because each command in a pod takes a process on the operator's machine.
	maxExecs = 32
	// execTime bounds such a command, so that one stuck node cannot hold up the others' answers.
	execTime = 5 * time.Minute
)

// Exec runs sluice in a pod, with some standard input. It fails only if sluice did not run.
type Exec func(ctx context.Context, pod Pod, input string, args ...string) (Output, error)

// Output is what a run of sluice printed, and its exit status.
type Output struct {
	Stdout, Stderr string
	Code           int
}

// RefusalError is the message of a sluice that ran, and gave no answer.
type RefusalError struct{ Output }

func (e RefusalError) Error() string {
	_, message, _ := strings.Cut(e.Stderr, "Error: ")
	return strings.TrimSpace(cmp.Or(message, e.Stderr, fmt.Sprint("no JSON, and exit status ", e.Code)))
}

// query runs sluice in a pod, and decodes its answer. That may come with any exit status.
func query[T any](ctx context.Context, c *Client, pod Pod, input string, args ...string) (value T, _ error) {
	if err := c.execs.Acquire(ctx, 1); err != nil {
		return value, err
	}
	defer c.execs.Release(1)
	ctx, cancel := context.WithTimeout(ctx, execTime)
	defer cancel()
	output, err := c.options.Exec(ctx, pod, input, slices.Concat(args, []string{"--output=json"})...)
	if err == nil && json.Unmarshal([]byte(output.Stdout), &value) != nil {
		err = RefusalError{output}
	}
	return value, err
}

// reply is one node's answer, or why it gave none.
type reply[T any] struct {
	node  string
	value T
	err   error
}

// gather runs sluice on every selected node that can have it. With an image, that
// includes those with another proxy. It fails if no node answers.
func gather[T any](ctx context.Context, c *Client, image string, args []string) ([]reply[T], error) {
	nodes, err := c.findAll(ctx)
	if err != nil {
		return nil, err
	}
	nodes = slices.DeleteFunc(nodes, func(n *node) bool { return n.exempt != "" })
	if len(nodes) == 0 {
		return nil, fmt.Errorf("%w: none of the nodes can run Sluice", ErrCluster)
	}
	replies, done := make([]reply[T], len(nodes)), c.progress(len(nodes))
	var group errgroup.Group
	group.SetLimit(c.options.Parallel)
	for i, n := range nodes {
		group.Go(func() error {
			defer done()
			r := &replies[i]
			run := func(pod Pod) (err error) {
				r.value, err = query[T](ctx, c, pod, "", args...)
				return err
			}
			r.node, r.err = n.name, c.runOn(ctx, n, image, run)
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(replies, func(r reply[T]) bool { return r.err == nil }) {
		return replies, nil
	}
	// What a Sluice said, such as that a flag is wrong, tells more than that another node has none.
	i := slices.IndexFunc(replies, func(r reply[T]) bool { return errors.As(r.err, &RefusalError{}) })
	return nil, replies[max(i, 0)].err
}

func (c *Client) runOn(ctx context.Context, n *node, image string, run func(Pod) error) error {
	if !n.ready {
		return fmt.Errorf("%w about node %s: %s", ErrCluster, n.name, notReady)
	}
	pod, err := c.sluiceOn(ctx, n)
	switch {
	case err == nil:
		return run(pod)
	case image != "":
		return c.visit(ctx, n, image, run)
	}
	return err
}

// Doctor runs the command line of "sluice doctor" on every selected node. Those that
// give no answer could not check.
func (c *Client) Doctor(ctx context.Context, image string, args []string) (merged checkup.Report, _ error) {
	replies, err := gather[checkup.Report](ctx, c, image, args)
	for _, r := range replies {
		if r.err == nil {
			merged.Merge(r.node, r.value.Checks...)
			continue
		}
		unasked := checkup.Outcome{
			Check: "all", Result: checkup.CouldNotCheck, Finding: r.err.Error(),
			Consequence: "Any fault may be there unseen.", Fix: "See `kubectl sluice nodes`.",
		}
		if errors.Is(r.err, ErrUpstream) {
			unasked.Finding = "The node runs kube-proxy."
			unasked.Fix = "Give --image, to check it from a pod of Sluice's."
		}
		merged.Merge(r.node, unasked)
	}
	return merged, err
}

// Top runs the command line of "sluice top" on every selected node, and adds up the
// samples, unranked. whole is false if a node other than kube-proxy's gave none.
func (c *Client) Top(ctx context.Context, args []string) (sum result.Top, whole bool, _ error) {
	replies, err := gather[result.Top](ctx, c, "", args)
	type subject struct {
		service  string
		endpoint netip.AddrPort
	}
	totals, noted := map[subject]result.Traffic{}, map[string][]string{}
	sum.Services, whole = []result.Traffic{}, true
	for _, r := range replies {
		switch {
		case errors.Is(r.err, ErrUpstream):
			r.value.Notes = []string{"not counted, as the node runs kube-proxy"}
		case r.err != nil:
			r.value.Notes, whole = []string{"not counted: " + r.err.Error()}, false
		default:
			sum.Nodes = append(sum.Nodes, r.node)
			sum.Time, sum.Seconds = r.value.Time, max(sum.Seconds, r.value.Seconds)
		}
		for _, note := range r.value.Notes {
			noted[note] = append(noted[note], r.node)
		}
		for _, row := range slices.Concat(r.value.Services, r.value.Endpoints) {
			row.Add(totals[subject{row.Service, row.Endpoint}])
			totals[subject{row.Service, row.Endpoint}] = row
		}
	}
	for _, row := range totals {
		if row.Endpoint.IsValid() {
			sum.Endpoints = append(sum.Endpoints, row)
		} else {
			sum.Services = append(sum.Services, row)
		}
	}
	for note, nodes := range noted {
		sum.Notes = append(sum.Notes, strings.Join(checkup.Abridge(nodes), ", ")+": "+note)
	}
	slices.Sort(sum.Notes)
	return sum, whole, err
}
