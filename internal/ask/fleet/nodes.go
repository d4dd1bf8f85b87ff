package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// metadataOnly makes a list of 150,000 endpoints a small one.
	metadataOnly = "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1," +
		"application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
	// hearingTime is how long a change may take from the API server to a node.
	hearingTime = time.Second
)

// worstFirst orders the nodes.
var worstFirst = []result.NodeHealth{
	result.NodeUnreachable, result.NodeNoProxy, result.NodeUnhealthy, result.NodeStarting, result.NodeWarning,
	result.NodeHealthy, result.NodeSkipped,
}

// Nodes asks every selected node once. A node that seems not to have heard of a
// change is asked again, since the change may have been on its way.
func (c *Client) Nodes(ctx context.Context) (result.Fleet, error) {
	// Before any node is asked, so that later changes count against none.
	cluster, err := c.census(ctx)
	if err != nil {
		return result.Fleet{}, err
	}
	nodes, err := c.findAll(ctx)
	if err != nil {
		return result.Fleet{}, err
	}
	rows := make([]result.FleetNode, len(nodes))
	done := c.progress(len(nodes))
	group, ctx := errgroup.WithContext(ctx)
	for i, n := range nodes {
		group.Go(func() (err error) {
			rows[i], err = c.describe(ctx, n, cluster)
			done()
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return result.Fleet{}, err
	}
	slices.SortStableFunc(rows, func(a, b result.FleetNode) int {
		x, y := cmp.Or(a.Behind, &result.Behind{}), cmp.Or(b.Behind, &result.Behind{})
		return cmp.Or(slices.Index(worstFirst, a.Health)-slices.Index(worstFirst, b.Health),
			y.Objects-x.Objects, cmp.Compare(y.Seconds, x.Seconds))
	})
	return result.Fleet{Nodes: rows, Unreachable: unreachable(rows)}, nil
}

// unreachable adds up which nodes cannot reach whose pods.
func unreachable(rows []result.FleetNode) (list []result.UnreachableNode) {
	names, from := map[string]string{}, map[string][]string{}
	for _, row := range rows {
		names[result.NodeDigest(row.Name)] = row.Name
		for _, digest := range row.Unreachable {
			from[digest] = append(from[digest], row.Name)
		}
	}
	for digest, nodes := range from {
		list = append(list, result.UnreachableNode{Name: names[digest], From: slices.Sorted(slices.Values(nodes))})
	}
	slices.SortFunc(list, func(a, b result.UnreachableNode) int {
		return cmp.Or(len(b.From)-len(a.From), cmp.Compare(a.Name, b.Name))
	})
	return list
}

func (c *Client) describe(ctx context.Context, n *node, cluster *census) (result.FleetNode, error) {
	if n.exempt != "" {
		return result.FleetNode{Name: n.name, Health: result.NodeSkipped, Notes: []string{n.exempt}}, nil
	}
	row := result.FleetNode{Name: n.name, Health: result.NodeNoProxy}
	if !n.ready {
		row.Notes = append(row.Notes, notReady)
	}
	if len(n.pods) > 0 {
		row.Pod, row.Version = n.pods[0].String(), n.pods[0].tag
	}
	if fault := n.fault(); fault != "" {
		row.Notes = append(row.Notes, fault)
		return row, nil
	}
	for _, other := range n.pods[1:] {
		row.Notes = append(row.Notes, fmt.Sprint("also has pod ", other))
	}

	heardBy := cluster.taken.Add(hearingTime)
	early := time.Now().Before(heardBy)
	a, err := c.ask(ctx, n.pods[0], "")
	if err == nil && early && cluster.unheard(a) {
		budget.Sleep(ctx, time.Until(heardBy))
		a, err = c.ask(ctx, n.pods[0], "")
	}
	if err != nil {
		row.Health, row.Notes = result.NodeUnreachable, append(row.Notes, err.Error())
		return row, cmp.Or(denied(err), ctx.Err())
	}

	row.Proxy, row.Version, row.Dataplane = a.proxy, cmp.Or(a.Version, row.Version), a.Dataplane
	row.Unreachable = a.Unreachable
	if a.Committed != (report.Versions{}) {
		row.Behind = &result.Behind{
			Objects: cluster.after(a.Committed), Seconds: a.PendingSeconds, Committed: a.Committed,
		}
	}
	faults := a.Faults()
	if cluster.unheard(a) {
		faults = append(faults, "has not heard of the latest changes")
	}
	row.Notes = append(row.Notes, faults...)
	switch {
	case !a.Healthy:
		row.Health = result.NodeUnhealthy
	case !a.Synced:
		row.Health = result.NodeStarting
	case len(faults) > 0, len(n.pods) > 1: // Only one of two proxies answers, and the other may wait for ever.
		row.Health = result.NodeWarning
	default:
		row.Health = result.NodeHealthy
	}
	return row, nil
}

const notReady = "the Node is not Ready"

// census has the version of every object that the nodes follow, in order.
type census struct {
	services, slices []uint64
	taken            time.Time
}

func (c *Client) census(ctx context.Context) (*census, error) {
	q := kubeapi.Query{Resource: "services", Accept: metadataOnly}
	q.ListOptions = metav1.ListOptions{LabelSelector: kubeapi.ServiceLabels, FieldSelector: kubeapi.ServiceFields}
	services, err := c.versions(ctx, q)
	q.FieldSelector = ""
	if apierrors.IsBadRequest(err) {
		services, err = c.versions(ctx, q)
	}
	if err != nil {
		return nil, err
	}
	q.Resource, q.LabelSelector = "endpointslices", kubeapi.SliceLabels
	endpointSlices, err := c.versions(ctx, q)
	return &census{services, endpointSlices, time.Now()}, err
}

func (c *Client) versions(ctx context.Context, q kubeapi.Query) (versions []uint64, err error) {
	_, err = list(ctx, c, q, func(object *metav1.PartialObjectMetadata) {
		versions = append(versions, report.ParseVersion(object.ResourceVersion))
	})
	slices.Sort(versions)
	return versions, err
}

// after counts the objects that changed after a position.
func (c *census) after(v report.Versions) int {
	later := func(versions []uint64, position uint64) int {
		i, _ := slices.BinarySearch(versions, position+1)
		return len(versions) - i
	}
	return later(c.services, v.Services) + later(c.slices, v.EndpointSlices)
}

// unheard reports whether the node is behind with nothing left to write. Its
// watch is then stuck, which the node itself cannot know.
func (c *census) unheard(a answer) bool {
	return a.Committed != (report.Versions{}) && a.PendingSeconds == 0 && c.after(a.Committed) > 0
}
