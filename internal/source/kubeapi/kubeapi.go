// Package kubeapi is the client of the Kubernetes API for the daemon and the commands.
// It takes the place of client-go's clientset, which links and initialises every API group.
package kubeapi

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	eventsv1 "k8s.io/api/events/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/rest"
)

// These select the objects that a node follows. Whoever judges a node's progress
// must select the same ones, since it hears nothing of the others.
const (
	// ServiceLabels leaves out the Services that are meant for another proxy.
	ServiceLabels = "!service.kubernetes.io/service-proxy-name"
	// SliceLabels leaves out the slices of headless Services. It does not go by the
	// proxy's name too: a slice's copy of that label can outlast the Service's.
	SliceLabels = "!" + corev1.IsHeadlessService
	// ServiceFields leaves out headless Services. API servers before 1.31 refuse it.
	ServiceFields = "spec.clusterIP!=" + corev1.ClusterIPNone
)

// pageSize bounds what one request of Each costs the API server.
const pageSize = 500

// groupPaths has the resources that are not in the core group.
var groupPaths = map[string]string{
	"endpointslices": "/apis/discovery.k8s.io/v1",
	"events":         "/apis/events.k8s.io/v1",
	"servicecidrs":   "/apis/networking.k8s.io/v1",
}

// Codecs encodes and decodes the objects of those groups.
var Codecs = sync.OnceValue(func() runtime.NegotiatedSerializer {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, discoveryv1.AddToScheme, eventsv1.AddToScheme,
		networkingv1.AddToScheme, metav1.AddMetaToScheme)
	utilruntime.Must(builder.AddToScheme(scheme))
	return serializer.NewCodecFactory(scheme).WithoutConversion()
})

// Client talks to one API server. Its requests share a connection.
type Client struct{ *rest.RESTClient }

// New returns a Client that prefers protobuf, unless config asks for JSON. It makes no request.
func New(config *rest.Config) (Client, error) {
	config = rest.CopyConfig(config)
	config.GroupVersion, config.NegotiatedSerializer = &corev1.SchemeGroupVersion, Codecs()
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	wanted := cmp.Or(config.AcceptContentTypes, config.ContentType, runtime.ContentTypeProtobuf)
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	if strings.HasPrefix(wanted, runtime.ContentTypeProtobuf) {
		config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	}
	client, err := rest.RESTClientFor(config)
	return Client{client}, err
}

// Request starts one about a resource in a namespace, or in all if that is empty.
func (c Client) Request(verb, resource, namespace string) *rest.Request {
	return c.Verb(verb).AbsPath(cmp.Or(groupPaths[resource], "/api/v1")).
		NamespaceIfScoped(namespace, namespace != "").Resource(resource)
}

// Query names a set of objects.
type Query struct {
	Resource, Namespace string
	metav1.ListOptions
	// Accept, if set, asks for another form than the objects themselves.
	Accept string
}

// Find starts a request for the objects of a query.
func (c Client) Find(q Query) *rest.Request {
	request := c.Request(http.MethodGet, q.Resource, q.Namespace).
		SpecificallyVersionedParams(&q.ListOptions, metav1.ParameterCodec, metav1.SchemeGroupVersion)
	if q.Accept != "" {
		request.SetHeader("Accept", q.Accept)
	}
	return request
}

// Each visits the objects of a query, with one page in memory at a time. It returns the list's version.
func Each[T runtime.Object](ctx context.Context, c Client, q Query, visit func(T)) (version string, err error) {
	for q.Limit = pageSize; ; q.ResourceVersion, q.ResourceVersionMatch = "", "" {
		page, err := c.Find(q).Do(ctx).Get()
		if err != nil {
			return "", err
		}
		err = meta.EachListItem(page, func(object runtime.Object) error {
			item, ok := object.(T)
			if !ok {
				return fmt.Errorf("the list holds a %T", object)
			}
			visit(item)
			return nil
		})
		if err != nil {
			return "", err
		}
		list := page.(metav1.ListInterface) // It has items.
		q.Continue = list.GetContinue()
		if q.Continue == "" {
			return list.GetResourceVersion(), nil
		}
	}
}
