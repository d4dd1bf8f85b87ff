package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/sluice/sluice/internal/source/api"
)

// apiClient makes only the requests that system:node-proxier allows. It keeps
// one page of a list in memory at a time.
type apiClient struct {
	core, discovery rest.Interface
	// err says why there is no client; every request then fails with it.
	err error
}

func newAPIClient(load func() (*rest.Config, error), timeout time.Duration) apiClient {
	config, err := load()
	if err == nil {
		config, err = api.ClientConfig(config)
	}
	if err != nil {
		return apiClient{err: err}
	}
	config.Timeout = timeout
	// Pages follow one another, which is limit enough.
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	core, coreErr := rest.RESTClientFor(config)
	config.APIPath, config.GroupVersion = "/apis", &discoveryv1.SchemeGroupVersion
	discovery, discoveryErr := rest.RESTClientFor(config)
	return apiClient{core, discovery, cmp.Or(coreErr, discoveryErr)}
}

// eachItem visits every object of a list, a page at a time.
func eachItem[T runtime.Object](
	ctx context.Context, request func() *rest.Request, selector string, visit func(T),
) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return request().SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion).
			Do(ctx).Get()
	})
	pages.PageBufferSize = 0
	return pages.EachListItem(ctx, metav1.ListOptions{LabelSelector: selector}, func(object runtime.Object) error {
		item, ok := object.(T)
		if !ok {
			return fmt.Errorf("the list holds a %T", object)
		}
		visit(item)
		return nil
	})
}

func (c apiClient) services(ctx context.Context) ([]service, error) {
	if c.err != nil {
		return nil, c.err
	}
	var result []service
	request := func() *rest.Request { return c.core.Get().Resource("services") }
	err := eachItem(ctx, request, "", func(s *corev1.Service) { result = append(result, newService(s)) })
	if err != nil {
		return nil, fmt.Errorf("list Services: %w", err)
	}
	return result, nil
}

// eachSlice visits the slices of a namespace, or of all if that is empty.
func (c apiClient) eachSlice(
	ctx context.Context, namespace, selector string, visit func(*discoveryv1.EndpointSlice),
) error {
	if c.err != nil {
		return c.err
	}
	request := func() *rest.Request {
		return c.discovery.Get().NamespaceIfScoped(namespace, namespace != "").Resource("endpointslices")
	}
	if err := eachItem(ctx, request, selector, visit); err != nil {
		return fmt.Errorf("list EndpointSlices: %w", err)
	}
	return nil
}

func (c apiClient) slices(ctx context.Context) ([]endpointSlice, error) {
	var result []endpointSlice
	err := c.eachSlice(ctx, metav1.NamespaceAll, discoveryv1.LabelServiceName, func(s *discoveryv1.EndpointSlice) {
		result = append(result, newEndpointSlice(s))
	})
	return result, err
}

// apiServers returns the endpoints of the kubernetes Service, sorted.
func (c apiClient) apiServers(ctx context.Context) ([]netip.AddrPort, error) {
	var result []netip.AddrPort
	err := c.eachSlice(ctx, metav1.NamespaceDefault, discoveryv1.LabelServiceName+"=kubernetes",
		func(s *discoveryv1.EndpointSlice) {
			result = append(result, targets(s)...)
		})
	slices.SortFunc(result, netip.AddrPort.Compare)
	return slices.Compact(result), err
}

func (c apiClient) node(ctx context.Context, name string) (*corev1.Node, error) {
	if c.err != nil {
		return nil, c.err
	}
	node := &corev1.Node{}
	if err := c.core.Get().Resource("nodes").Name(name).Do(ctx).Into(node); err != nil {
		return nil, fmt.Errorf("get Node %q: %w", name, err)
	}
	return node, nil
}

func (c apiClient) eachNode(ctx context.Context, selector string, visit func(*corev1.Node)) error {
	if c.err != nil {
		return c.err
	}
	err := eachItem(ctx, func() *rest.Request { return c.core.Get().Resource("nodes") }, selector, visit)
	if err != nil {
		return fmt.Errorf("list Nodes: %w", err)
	}
	return nil
}

// findNode returns the name of the one Node that matches, or "" if there are
// more or fewer.
func (c apiClient) findNode(ctx context.Context, match func(*corev1.Node) bool) (string, error) {
	var names []string
	err := c.eachNode(ctx, "", func(n *corev1.Node) {
		if match(n) {
			names = append(names, n.Name)
		}
	})
	if err != nil || len(names) != 1 {
		return "", err
	}
	return names[0], nil
}
