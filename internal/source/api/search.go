package api

import (
	"context"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
)

const (
	// headStart is how long a way is tried alone, unless it fails sooner.
	headStart = 400 * time.Millisecond
	// checkTimeout is how long each way of a search gets.
	checkTimeout = 10 * time.Second
	// serviceDraws is how often the ClusterIP is tried. Its rules may choose a dead server each time.
	serviceDraws = 10

	// pastRules and throughService are the names of two ways. The others go by a server's address.
	pastRules      = "past the node's rules"
	throughService = "the Service default/kubernetes"
)

// ways returns all that may lead to an API server, the best first.
func (f *Failover) ways(req *http.Request) []way {
	ways := []way{f.ordinary, {pastRules, f.routes.dialPastRules}}
	// Any other address may be a stranger's by now, so it is tried only if the server must prove
	// who it is. An HTTP proxy proves nothing, and is not to be replaced with an API server.
	if proxy, err := f.proxy(req); req.URL.Scheme != "https" || f.config.Insecure || proxy != nil || err != nil {
		return ways
	}
	for _, server := range f.servers.all() {
		if server.String() != req.URL.Host {
			ways = append(ways, f.wayTo(server))
		}
	}
	// A new container knows no server, but the rules that are in the kernel do. The kubelet gives it their ClusterIP.
	service, err := netip.ParseAddrPort(
		net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")))
	if err != nil || service.String() == req.URL.Host {
		return ways
	}
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{Timeout: dialTimeout, KeepAlive: keepAlive}).DialContext(ctx, network, service.String())
	}
	return append(ways, slices.Repeat([]way{{throughService, dial}}, serviceDraws)...)
}

func (f *Failover) wayTo(server netip.AddrPort) way {
	return way{server.String(), func(ctx context.Context, network, _ string) (net.Conn, error) {
		return f.routes.dialPastRules(ctx, network, server.String())
	}}
}

func (f *Failover) proxy(req *http.Request) (*url.URL, error) {
	if f.config.Proxy != nil {
		return f.config.Proxy(req)
	}
	return utilnet.NewProxierWithNoProxyCIDR(http.ProxyFromEnvironment)(req)
}

// search returns the first way that works, or nil. A silent one holds up the next only for its head start.
func (f *Failover) search(ctx context.Context, ways []way) *way {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan *way, len(ways))
	for started, ended := 0, 0; ended < len(ways); {
		var next <-chan time.Time
		if started < len(ways) {
			w := ways[started]
			go func() { results <- f.check(ctx, w, checkTimeout) }()
			started, next = started+1, time.After(headStart)
		}
		select {
		case <-next:
		case found := <-results:
			if found != nil {
				return found
			}
			ended++
		}
	}
	return nil
}

// check asks the server at the end of a way whether it is ready. It returns
// a way to that very server, or nil. A refusal of the question counts as a yes.
func (f *Failover) check(ctx context.Context, w way, limit time.Duration) *way {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	tlsConfig, err := rest.TLSConfigFor(f.config)
	if err != nil {
		return nil
	}
	// A transport of its own, since any other would use a connection that it already has.
	transport := &http.Transport{
		TLSClientConfig: tlsConfig, Proxy: f.proxy, DisableKeepAlives: true, ForceAttemptHTTP2: true,
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			conn, err := w.dial(ctx, network, address)
			if err == nil {
				context.AfterFunc(ctx, func() { conn.Close() }) // A handshake would outlast the request.
			}
			return conn, err
		},
	}
	client, err := rest.HTTPWrappersForConfig(f.config, transport)
	if err != nil {
		return nil
	}
	server, _, err := rest.DefaultServerUrlFor(f.config)
	if err != nil {
		return nil
	}
	found := w
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		if w.via != throughService {
			return
		}
		if peer := peerOf(info.Conn); peer.String() != info.Conn.RemoteAddr().String() {
			found = f.wayTo(peer) // The next connection to the ClusterIP would draw again.
		}
	}}
	req, err := http.NewRequestWithContext(httptrace.WithClientTrace(ctx, trace),
		http.MethodGet, server.JoinPath("readyz").String(), nil)
	if err != nil {
		return nil
	}
	resp, err := client.RoundTrip(req)
	if err != nil {
		return nil
	}
	resp.Body.Close()
	if resp.StatusCode >= http.StatusInternalServerError {
		return nil
	}
	return &found
}
