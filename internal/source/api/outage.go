package api

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

// outage lasts from the first failure of any feed until all of them watch
// again. The log gets one line at each end.
type outage struct {
	mu sync.Mutex
	// causes has the last failure of each resource that is not being watched.
	causes map[string]string
	since  time.Time
}

// fail records a failure. lastHeard is when the state was last known to be current.
func (o *outage) fail(logger klog.Logger, resource string, err error, lastHeard time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	cause := brief(err)
	if len(o.causes) == 0 {
		o.causes, o.since = map[string]string{}, lastHeard
		logger.Error(nil, cause+"; the rules stay as they are until the API server answers", "resource", resource)
	}
	logger.V(2).Info("An API request failed", "resource", resource, "err", err)
	o.causes[resource] = cause
}

// clear records that a resource is being watched.
func (o *outage) clear(logger klog.Logger, resource string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	_, failed := o.causes[resource]
	delete(o.causes, resource)
	if failed && len(o.causes) == 0 {
		logger.Info("The API server answers again", "staleFor", time.Since(o.since).Round(time.Second))
	}
}

// state returns zero values unless there is an outage.
func (o *outage) state() (since time.Time, cause string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.causes) == 0 {
		return time.Time{}, ""
	}
	return o.since, o.causes[slices.Min(slices.Collect(maps.Keys(o.causes)))]
}

// brief returns an error's cause, without the URL and addresses in front of it.
func brief(err error) string {
	if errors.Is(err, net.ErrClosed) {
		return "no answer in time" // Only the watchdog closes a connection that is in use.
	}
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		err = e.Err
	}
	if e, ok := errors.AsType[*os.SyscallError](err); ok {
		err = e.Err
	}
	// A load balancer may answer with a whole web page.
	return fmt.Sprintf("%.200s", strings.TrimPrefix(strings.TrimPrefix(err.Error(), "http2: "), "net/http: "))
}
