// Package fleet looks at every node's proxy from outside, with an operator's
// credentials. It asks each node's health port through the API server's pod
// proxy, so it needs no route to the nodes and they need no new rights.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
)

// ErrCluster marks a failure to learn something from the cluster, as opposed to
// a mistake in the question.
var ErrCluster = errors.New("cannot ask the cluster")

const (
	// pageSize bounds what one list costs the API server.
	pageSize = 500
	// apiTimeout bounds a request to the API server itself, unless the
	// configuration has a timeout.
	apiTimeout = time.Minute
)

// Options say where the proxies are, and bound the requests to them.
type Options struct {
	// NodeSelector is a label selector; empty selects every node.
	NodeSelector string
	// ProxyNamespace is where the proxies' pods are; empty looks everywhere.
	ProxyNamespace string
	// ProxySelectors are label selectors, of which a proxy's pod matches one.
	ProxySelectors []string
	// HealthPort is used for pods that have no HTTP probe to name it.
	HealthPort int
	// Parallel is the most nodes that are asked at once.
	Parallel int
	// NodeTimeout is how long one node may take to answer.
	NodeTimeout time.Duration
	// OnProgress, if set, is told how many nodes are done. Calls can overlap.
	OnProgress func(done, total int)
}

// DefaultOptions finds the pods of Sluice's own manifests, of kubeadm and its
// like, and the static pods of GKE and kops.
func DefaultOptions() Options {
	return Options{
		ProxySelectors: []string{"app.kubernetes.io/name=sluice", "k8s-app=kube-proxy", "component=kube-proxy"},
		HealthPort:     10256, Parallel: 128, NodeTimeout: 5 * time.Second,
	}
}

// Client asks one cluster. It is safe for concurrent use.
type Client struct {
	options         Options
	http            *http.Client
	core, discovery *rest.RESTClient
	timeout         time.Duration
	slots           *semaphore.Weighted
}

// New returns a Client. It makes no request.
func New(config *rest.Config, options Options) (*Client, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, discoveryv1.AddToScheme, metav1.AddMetaToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	c := &Client{
		options: options, timeout: cmp.Or(config.Timeout, apiTimeout),
		slots: semaphore.NewWeighted(int64(options.Parallel)),
	}

	config = rest.CopyConfig(config)
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.Timeout, config.QPS = 0, -1 // Contexts and slots do the bounding.
	var err error
	c.http, err = rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	c.core, err = rest.RESTClientForConfigAndClient(config, c.http)
	if err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/apis", &discoveryv1.SchemeGroupVersion
	c.discovery, err = rest.RESTClientForConfigAndClient(config, c.http)
	return c, err
}

// query names a set of objects.
type query struct {
	client              *rest.RESTClient
	resource, namespace string
	options             metav1.ListOptions
	// accept, if set, asks for another form than the objects themselves.
	accept string
}

// listOf is a pointer to a list type of the API.
type listOf[L any] interface {
	*L
	runtime.Object
	metav1.ListInterface
}

// list hands each page of a list to visit, and returns the list's version.
func list[L any, P listOf[L]](ctx context.Context, c *Client, q query, visit func(P)) (version string, err error) {
	q.options.Limit = pageSize
	for {
		request := q.client.Get().NamespaceIfScoped(q.namespace, q.namespace != "").Resource(q.resource).
			Timeout(c.timeout).
			SpecificallyVersionedParams(&q.options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
		if q.accept != "" {
			request.SetHeader("Accept", q.accept)
		}
		page := P(new(L))
		if err := request.Do(ctx).Into(page); err != nil {
			return "", fmt.Errorf("%w for %s: %w", ErrCluster, q.resource, err)
		}
		visit(page)
		if page.GetContinue() == "" {
			return page.GetResourceVersion(), nil
		}
		q.options.Continue, q.options.ResourceVersion, q.options.ResourceVersionMatch = page.GetContinue(), "", ""
	}
}

// pod starts a request about one pod.
func (c *Client) pod(verb, namespace, name string) *rest.Request {
	return c.core.Verb(verb).Namespace(namespace).Resource("pods").Name(name)
}

func (c *Client) progress(done, total int) {
	if c.options.OnProgress != nil {
		c.options.OnProgress(done, total)
	}
}
