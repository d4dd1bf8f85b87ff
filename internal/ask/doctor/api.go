package doctor

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/source/kubeapi"
)

// apiClient makes only the requests that system:node-proxier allows.
type apiClient struct {
	kubeapi.Client
	// err says why there is no client; every request then fails with it.
	err error
}

func newAPIClient(load func() (*rest.Config, error), timeout time.Duration) apiClient {
	config, err := load()
	if err != nil {
		return apiClient{err: err}
	}
	// Pages follow one another, which is limit enough.
	config.Timeout, config.QPS, config.WarningHandler = timeout, -1, rest.NoWarnings{}
	client, err := kubeapi.New(config)
	return apiClient{client, err}
}

// list returns what keep makes of each object that the labels select. kinds is such as "Services".
func list[T runtime.Object, R any](
	ctx context.Context, c apiClient, kinds, namespace, labels string, keep func(T) R,
) (kept []R, err error) {
	if c.err != nil {
		return nil, c.err
	}
	q := kubeapi.Query{Resource: strings.ToLower(kinds), Namespace: namespace}
	q.LabelSelector = labels
	if _, err := kubeapi.Each(ctx, c.Client, q, func(object T) { kept = append(kept, keep(object)) }); err != nil {
		return nil, fmt.Errorf("list %s: %w", kinds, err)
	}
	return kept, nil
}

// apiServers returns the endpoints of the kubernetes Service, sorted.
func (c apiClient) apiServers(ctx context.Context) ([]netip.AddrPort, error) {
	const labels = discoveryv1.LabelServiceName + "=kubernetes"
	bySlice, err := list(ctx, c, "EndpointSlices", metav1.NamespaceDefault, labels, targets)
	return slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(bySlice...)), netip.AddrPort.Compare)), err
}

func (c apiClient) node(ctx context.Context, name string) (node, error) {
	if c.err != nil {
		return node{}, c.err
	}
	found := &corev1.Node{}
	if err := c.Request(http.MethodGet, "nodes", "").Name(name).Do(ctx).Into(found); err != nil {
		return node{}, fmt.Errorf("get Node %q: %w", name, err)
	}
	return newNode(found), nil
}
