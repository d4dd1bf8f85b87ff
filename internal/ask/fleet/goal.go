package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/pkg/report"
)

// ErrNotAService is returned for a Service that does not exist or gets no rules.
var ErrNotAService = errors.New("nothing to wait for")

// maxLookups bounds the reads of history for one goal. A node at yet another
// version waits for its next bookmark, which comes within a minute.
const maxLookups = 256

// state maps the names of some objects to their versions.
type state map[string]uint64

// goal is the present state of a Service's objects of one kind. It decides
// whether a node that has committed some version of that kind has this state.
//
// A node that has reached the version of the list certainly has it. But that
// version counts every write to the cluster, and a node hears only of its own
// kinds, so on a quiet cluster it gets there a minute late, or never. A node that
// is short of the newest object certainly lacks it. In between, only a deletion
// can be missing, and a deletion leaves no object to carry a version. So there
// the goal asks the API server what the objects were at the node's version.
type goal struct {
	// read lists the objects as the options say, and returns the list's version.
	read func(context.Context, metav1.ListOptions) (state, uint64, error)

	want           state
	newest, listed uint64

	mu sync.Mutex
	// history says for a version whether the objects were as wanted then. It
	// has nil for one that the API server has forgotten.
	history map[uint64]*bool
	// cached is a version from the API server's cache that has the wanted state, or 0.
	cached uint64
}

// set makes the present state the wanted one.
func (g *goal) set(ctx context.Context) (err error) {
	g.want, g.listed, err = g.read(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	if g.listed == 0 {
		return fmt.Errorf("%w: its resource versions are not numbers", ErrCluster)
	}
	g.newest, g.history = 0, map[uint64]*bool{}
	for _, version := range g.want {
		g.newest = max(g.newest, version)
	}
	return nil
}

// reachedAt reports whether version has the wanted state, or a later one.
func (g *goal) reachedAt(ctx context.Context, version uint64) (bool, error) {
	if version >= g.listed || version < max(g.newest, 1) {
		return version >= g.listed, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	same, asked := g.history[version]
	if !asked && len(g.history) < maxLookups {
		then, _, err := g.read(ctx, metav1.ListOptions{
			ResourceVersion: strconv.FormatUint(version, 10), ResourceVersionMatch: metav1.ResourceVersionMatchExact,
		})
		switch {
		case err == nil:
			same = ptr.To(maps.Equal(then, g.want))
		case !apierrors.IsResourceExpired(err) && !apierrors.IsGone(err):
			return false, err
		}
		g.history[version] = same
	}
	if same != nil {
		return *same, nil
	}
	return g.reachedCache(ctx, version)
}

// reachedCache is for a version whose history is gone. Behind an etcd that sends
// no progress notices, every node of a quiet cluster stays at such a version, and
// so does the API server's cache, from which the nodes are fed.
func (g *goal) reachedCache(ctx context.Context, version uint64) (bool, error) {
	if g.cached == 0 {
		then, at, err := g.read(ctx, metav1.ListOptions{ResourceVersion: "0"})
		if err != nil || at < g.listed && !maps.Equal(then, g.want) {
			return false, err
		}
		g.cached = at
	}
	return g.cached != 0 && version >= g.cached, nil
}

// target is the state of a Service that the nodes are to have.
type target struct {
	// service is nil for a deleted one, and then slices is nil too: without
	// their Service, slices make no rules.
	service          *corev1.Service
	services, slices *goal
	readyEndpoints   int
}

// newTarget reads a Service's present state.
func (c *Client) newTarget(ctx context.Context, name types.NamespacedName) (*target, error) {
	t := &target{}
	q := kubeapi.Query{Resource: "services", Namespace: name.Namespace}
	q.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name.Name).String()
	t.services = newGoal(c, q, func(service *corev1.Service, present bool) bool {
		if present {
			t.service = service
		}
		return whyNoRules(service) == ""
	})
	if err := t.services.set(ctx); err != nil || t.service == nil {
		return t, err
	}
	q.Resource, q.FieldSelector = "endpointslices", ""
	q.LabelSelector = kubeapi.SliceLabels + "," + discoveryv1.LabelServiceName + "=" + name.Name
	t.slices = newGoal(c, q, func(slice *discoveryv1.EndpointSlice, present bool) bool {
		for _, endpoint := range slice.Endpoints {
			if present && ptr.Deref(endpoint.Conditions.Ready, true) {
				t.readyEndpoints++
			}
		}
		return true
	})
	return t, t.slices.set(ctx)
}

// newGoal returns a goal for those objects of a query that count. present is false in a read of history.
func newGoal[T interface {
	runtime.Object
	metav1.Object
}](c *Client, q kubeapi.Query, counts func(object T, present bool) bool) *goal {
	return &goal{read: func(ctx context.Context, at metav1.ListOptions) (state, uint64, error) {
		q, found := q, state{}
		q.ResourceVersion, q.ResourceVersionMatch = at.ResourceVersion, at.ResourceVersionMatch
		version, err := list(ctx, c, q, func(object T) {
			if counts(object, at.ResourceVersion == "") {
				found[object.GetName()] = report.ParseVersion(object.GetResourceVersion())
			}
		})
		return found, version, err
	}}
}

// whyNoRules is empty for a Service that the nodes write rules for.
func whyNoRules(service *corev1.Service) string {
	ours, _ := labels.Parse(kubeapi.ServiceLabels) // A constant, which every list relies on.
	switch {
	case service.Spec.Type == corev1.ServiceTypeExternalName:
		return "is of type ExternalName"
	case service.Spec.ClusterIP == corev1.ClusterIPNone:
		return "is headless"
	case !ours.Matches(labels.Set(service.Labels)):
		return "is labelled for another proxy"
	}
	return ""
}
