// Package api follows Services, EndpointSlices and this node's Node on an API
// server. It keeps no API object: each becomes part of a model.Update as soon
// as it is decoded.
package api

import (
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/pkg/report"
)

// backoffReset is how long it takes for past failures to be forgotten.
const backoffReset = 2 * time.Minute

// optionalRetry is how long to wait before asking again for a kind that the cluster lacks.
const optionalRetry = 10 * time.Minute

// allNodesPatience is how long the list of all Nodes may hold up the first write.
const allNodesPatience = 10 * time.Second

// timing holds the waits, so that tests can shorten them.
type timing struct {
	// silence is how long a request may go without a byte. Up to a fifth is
	// added as jitter. The API server sends a bookmark every minute.
	silence time.Duration
	// rewatch is the longest pause after a watch that broke off.
	rewatch time.Duration
	// backoff paces lists and failed watches.
	backoff wait.Backoff
}

var defaultTiming = timing{
	silence: 75 * time.Second,
	rewatch: time.Second,
	backoff: wait.Backoff{
		Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 15 * time.Second, Steps: math.MaxInt32,
	},
}

// Source follows one API server.
type Source struct {
	// Restart, if set before Run, says that the node has rules already. The first
	// lists are then consistent reads, as a server's cache may be older than the
	// rules. Before Kubernetes 1.31 and etcd 3.4.31, such reads go to etcd.
	Restart bool
	// ServiceCIDRs, if set before Run, has those followed too.
	ServiceCIDRs bool
	// NodeAddresses does the same for the addresses of all Nodes.
	NodeAddresses bool
	// Failover, if set before Run, is told of the endpoints of default/kubernetes.
	Failover *Failover

	host     string
	logger   klog.Logger
	outage   outage
	timing   timing
	watchdog *watchdog
	metrics  *sourceMetrics
	feeds    []*feed
}

// New returns a Source that hands every change to sink, which then owns the
// update. Calls of sink can overlap, but never for one kind of object.
func New(config *rest.Config, nodeName string, sink func(*model.Update)) (*Source, error) {
	return newSource(config, nodeName, sink, defaultTiming)
}

func newSource(config *rest.Config, nodeName string, sink func(*model.Update), t timing) (*Source, error) {
	config = rest.CopyConfig(config)
	config.Timeout = 0 // It would cut every watch short; the watchdog bounds requests.
	s := &Source{host: config.Host, timing: t, watchdog: newWatchdog(config, t.silence)}
	s.metrics = newMetrics(s.watchdog.contactAge)
	client, err := kubeapi.New(config)
	if err != nil {
		return nil, fmt.Errorf("setting up the API client: %w", err)
	}
	for _, k := range []kind{services(), endpointSlices(s.sawSlice), node(nodeName), serviceCIDRs(), nodeAddresses()} {
		s.feeds = append(s.feeds, &feed{kind: k, client: client, sink: sink, source: s})
	}
	return s, nil
}

// Run lists and watches until ctx ends. It outlasts any outage: meanwhile the
// sink hears nothing, and afterwards it gets what was missed.
func (s *Source) Run(ctx context.Context) {
	defer s.watchdog.dialer.CloseAll()
	logger := klog.FromContext(ctx)
	s.logger = logger.WithValues("server", s.host)
	s.logger.Info("Reading Services from the API server", "consistentRead", s.Restart)
	// The feeds log an outage once. A Reflector would log every attempt, with its URL.
	ctx = klog.NewContext(ctx, logger.V(2))
	var wg sync.WaitGroup
	// Nothing is written before this node's own Node is in, so that waits a while for
	// the others. A restart would else take routes away, and put them back.
	nodesAnswered := make(chan struct{})
	answered := sync.OnceFunc(func() { close(nodesAnswered) })
	if !s.NodeAddresses {
		answered()
	}
	for _, f := range s.feeds {
		if f.optional && !f.wanted(s) {
			continue
		}
		allNodes, ownNode := f.resource == "nodes" && f.optional, f.resource == "nodes" && !f.optional
		if sink := f.sink; allNodes {
			f.sink = func(u *model.Update) {
				sink(u)
				answered()
			}
		}
		backoff := s.timing.backoff
		reflector := cache.NewReflectorWithOptions(f.listerWatcher(), f.newObject(), f,
			cache.ReflectorOptions{Name: f.resource, Logger: &logger, Backoff: &backoff})
		delay := s.timing.backoff.DelayWithReset(clock.RealClock{}, backoffReset)
		wg.Go(func() {
			if ownNode {
				select {
				case <-nodesAnswered:
				case <-time.After(allNodesPatience):
				case <-ctx.Done():
				}
			}
			for ; ctx.Err() == nil; budget.Sleep(ctx, delay()) {
				// The feed has recorded the error.
				err := reflector.ListAndWatchWithContext(ctx)
				if f.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)) {
					s.logger.V(1).Info("Doing without a kind of object", "resource", f.resource, "err", err)
					if allNodes {
						answered()
					}
					budget.Sleep(ctx, wait.Jitter(optionalRetry, 1))
				}
			}
		})
	}
	wg.Wait()
}

func (s *Source) sawSlice(slice *discoveryv1.EndpointSlice) {
	if s.Failover != nil {
		s.Failover.servers.learn(slice)
	}
}

// Status describes the connection.
func (s *Source) Status() report.Source {
	status := report.Source{Kind: report.SourceAPI, Location: s.host, LastContact: s.watchdog.lastContact()}
	status.StaleSince, status.Error = s.outage.state()
	if s.Failover != nil {
		status.Via = s.Failover.passage().via
	}
	return status
}
