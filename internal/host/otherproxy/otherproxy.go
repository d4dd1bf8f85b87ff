// Package otherproxy notices a second Service proxy on the node.
//
// A proxy that waits for one that is not there causes an outage, so only
// positive evidence counts, and only from root or this process's own user:
//
//   - a Sluice holds the node's lock;
//   - a server on the metrics port answers /proxyMode as kube-proxy does;
//   - a kube-proxy process shares this network namespace.
//
// A busy port is no evidence. Neither is an answer on the health port, which
// network plugins serve too.
package otherproxy

import (
	"context"
	"os"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

const (
	kubeProxy = "kube-proxy"
	// answerTimeout bounds the wait for another process on this machine.
	answerTimeout = time.Second
	// rewriteMemory is how long a rewrite of the rules counts as evidence.
	rewriteMemory = 10 * time.Minute
)

// findKubeProxy returns a running kube-proxy, or nil.
func findKubeProxy(ctx context.Context, ports *metricsPorts) *report.OtherProxy {
	if found := ports.ask(ctx); found != nil {
		return found
	}
	return findProcess()
}

func trusted(uid int) bool { return uid == 0 || uid == os.Geteuid() }

// Watcher looks for other proxies on behalf of a running one.
type Watcher struct {
	ports     metricsPorts
	lock      lock
	last      *report.OtherProxy
	rewritten atomic.Pointer[time.Time]
}

// NewWatcher returns a Watcher that tells other Sluices the mode.
func NewWatcher(mode, metricsAddress string) *Watcher {
	return &Watcher{ports: metricsPorts{configured: metricsAddress}, lock: lock{mode: mode}}
}

// Look returns the other proxy, or nil, and takes the node's lock if it is
// free. It is not safe for concurrent use.
func (w *Watcher) Look(ctx context.Context) *report.OtherProxy {
	found := w.lock.take()
	if found == nil {
		found = findKubeProxy(ctx, &w.ports)
	}
	if found == nil && w.last != nil {
		w.rewritten.Store(nil) // The author of any rewrite has left.
	}
	w.last = found
	if at := w.rewritten.Load(); found == nil && at != nil && time.Since(*at) < rewriteMemory {
		return &report.OtherProxy{Name: kubeProxy, Evidence: "it has rewritten the Service rules"}
	}
	return found
}

// SawRewrite records that kube-proxy's rules have replaced this proxy's. That is
// the only sign of one in another pod that started later, and so got no port.
func (w *Watcher) SawRewrite() { w.rewritten.Store(new(time.Now())) }

// Close gives up the lock.
func (w *Watcher) Close() { w.lock.release() }
