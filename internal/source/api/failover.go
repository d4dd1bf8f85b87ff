package api

import (
	"context"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/connrotation"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/model"
)

const (
	// connectPatience is how long a request waits for a connection before other ways are tried too.
	connectPatience = 3 * time.Second
	// returnPeriod is the least time between two checks of the ordinary way, while another is in use.
	returnPeriod = 3 * time.Second
	// returnAfter is how many of those must pass in a row.
	returnAfter = 3
)

// Failover keeps clients connected to some API server of the cluster.
//
// All connections go one way, at first the ordinary one to the kubeconfig's address. If
// that gives a request no connection, a search finds another. Only the dialling changes,
// so on every way a server must show a certificate for the kubeconfig's name, from its CA.
type Failover struct {
	config   *rest.Config
	routes   routes
	servers  *servers
	ordinary way
	searches singleflight.Group

	mu      sync.Mutex
	current *passage
	// fruitless spaces the searches that find no other way: all nodes make them while the servers are overloaded.
	fruitless budget.Backoff
}

// A way leads to an API server.
type way struct {
	// via is empty for the ordinary way.
	via  string
	dial dialFunc
}

// A passage is the time for which one way is in use.
type passage struct {
	way
	conns *connrotation.Dialer
	// lasts ends with the passage.
	lasts context.Context
	end   context.CancelFunc
}

// NewFailover tells sink of the addresses that it dials. It keeps those of
// the API servers in a file for its next run, unless the name is empty.
func NewFailover(config *rest.Config, file string, sink func(*model.Update)) *Failover {
	f := &Failover{config: rest.CopyConfig(config), routes: routes{sink: sink}, servers: loadServers(file, config.Host)}
	f.ordinary = way{dial: f.routes.dial}
	f.current, f.fruitless = newPassage(f.ordinary), budget.Backoff{First: time.Second, Last: 8 * time.Second}
	return f
}

func newPassage(w way) *passage {
	p := &passage{way: w, conns: connrotation.NewDialer(w.dial)}
	p.lasts, p.end = context.WithCancel(context.Background())
	return p
}

// Config returns the config for a client that fails over.
func (f *Failover) Config() *rest.Config {
	config := rest.CopyConfig(f.config)
	config.Dial = f.dial
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return failoverTransport{f, next} })
	return config
}

func (f *Failover) passage() *passage {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.current
}

// move ends a passage with all its connections, and starts one on another way. Watches resume there.
func (f *Failover) move(from *passage, to way) (moved bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current != from {
		return false
	}
	f.current = newPassage(to)
	f.fruitless.Reset()
	from.end()
	from.conns.CloseAll()
	return true
}

func (f *Failover) dial(ctx context.Context, network, address string) (net.Conn, error) {
	p := f.passage()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.lasts, cancel)()
	conn, err := p.conns.DialContext(ctx, network, address)
	if err == nil && p.lasts.Err() != nil { // It came too late for move to close it.
		conn.Close()
		return nil, net.ErrClosed
	}
	return conn, err
}

// Run returns to the ordinary way whenever that works again, until ctx ends.
func (f *Failover) Run(ctx context.Context) {
	for passed := 0; ctx.Err() == nil; budget.Sleep(ctx, wait.Jitter(returnPeriod, 0.5)) {
		// A way that is slower than connectPatience would be left again at once.
		p := f.passage()
		if p.via == "" || f.check(ctx, f.ordinary, connectPatience) == nil {
			passed = 0
			continue
		}
		passed++
		if passed >= returnAfter && f.move(p, f.ordinary) {
			klog.FromContext(ctx).Info("Returned to the API server's own address", "server", f.config.Host)
			passed = 0
		}
	}
}

// leave looks for a way that works, and moves there. Requests that fail together share the search.
func (f *Failover) leave(req *http.Request, p *passage) {
	search := f.searches.DoChan("", func() (any, error) {
		found := f.search(p.lasts, f.ways(req))
		if found == nil || found.via == p.via || !f.move(p, *found) {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.fruitless.Fail()
			return nil, nil
		}
		logger := klog.Background().WithValues("server", f.config.Host)
		switch found.via {
		case "":
			logger.Info("Returned to the API server's own address")
		case pastRules:
			logger.Error(nil, "Reached the API server only past the node's rules. "+
				"Check the Services that claim its address, or its name server's")
		default:
			logger.Error(nil, "The API server's address does not answer; going on through another", "via", found.via)
		}
		return nil, nil
	})
	select {
	case <-search:
	case <-req.Context().Done():
	}
}

// searchPause returns how long it is until the next search is due.
func (f *Failover) searchPause() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Until(f.fruitless.Until)
}

type failoverTransport struct {
	failover *Failover
	next     http.RoundTripper
}

// RoundTrip repeats a request that got no connection, with TLS none to the right server, if another way works.
func (t failoverTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	f, p := t.failover, t.failover.passage()
	leave := sync.OnceFunc(func() { f.leave(req, p) })
	slow := time.AfterFunc(max(connectPatience, f.searchPause()), leave)
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		slow.Stop()
		connected.Store(true)
		if !info.Reused { // Closing a netfilter socket waits for any commit in progress.
			go func() { f.servers.add(peerOf(info.Conn)) }()
		}
	}}
	resp, err := t.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	slow.Stop()
	if err == nil || req.Context().Err() != nil {
		return resp, err
	}
	if !connected.Load() && f.searchPause() <= 0 {
		leave()
	}
	if f.passage() == p || req.Body != nil {
		return nil, err
	}
	return t.RoundTrip(req)
}
