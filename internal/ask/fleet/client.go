// Package fleet looks at every node's proxy from outside, with an operator's
// credentials. It asks each node's health port through the API server's pod
// proxy, so it needs no route to the nodes and they need no new rights.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/pkg/report"
)

// ErrCluster marks a failure to learn something from the cluster, as opposed to
// a mistake in the question.
var ErrCluster = errors.New("cannot ask the cluster")

// apiTimeout bounds a request to the API server itself, unless the configuration has a timeout.
const apiTimeout = time.Minute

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
	// Exec runs sluice in a pod.
	Exec Exec
	// OnProgress, if set, is told how many nodes are done.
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
	options Options
	api     kubeapi.Client
	// slots bound the requests to health ports, and execs the commands in pods.
	slots, execs *semaphore.Weighted
}

// New returns a Client. It makes no request.
func New(config *rest.Config, options Options) (*Client, error) {
	config = rest.CopyConfig(config)
	config.Timeout, config.QPS = cmp.Or(config.Timeout, apiTimeout), -1 // The slots are limit enough.
	api, err := kubeapi.New(config)
	parallel := int64(options.Parallel)
	return &Client{options, api, semaphore.NewWeighted(parallel), semaphore.NewWeighted(min(parallel, maxExecs))}, err
}

// list visits the objects of a query, and returns the list's version.
func list[T runtime.Object](ctx context.Context, c *Client, q kubeapi.Query, visit func(T)) (uint64, error) {
	version, err := kubeapi.Each(ctx, c.api, q, visit)
	if err != nil {
		err = fmt.Errorf("%w for %s: %w", ErrCluster, q.Resource, err)
	}
	return report.ParseVersion(version), err
}

// pod starts a request about one pod.
func (c *Client) pod(verb, namespace, name string) *rest.Request {
	return c.api.Request(verb, "pods", namespace).Name(name)
}

// progress reports that no node is done, and returns a function to call for each that is.
func (c *Client) progress(total int) (step func()) {
	var mu sync.Mutex
	done := 0
	step = func() {
		mu.Lock()
		defer mu.Unlock()
		if c.options.OnProgress != nil {
			c.options.OnProgress(done, total)
		}
		done++
	}
	step()
	return step
}
