package api

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/direct"
	"github.com/sluice/sluice/internal/model"
)

const (
	// detourTimeout bounds each look-up and each connect of a detour.
	detourTimeout = 3 * time.Second
	// keptAddresses and keptPeers bound what is remembered of a name whose addresses keep changing.
	keptAddresses = 32
	keptPeers     = 4
)

// AroundServices returns a config whose requests no Service can keep from the API server.
//
// A request first goes the ordinary way, since the server may be behind a Service
// on purpose. If that gives it no connection, it goes past the node's Service
// rules, and then to the servers that have answered before. sink is told of the
// addresses that are dialled.
func AroundServices(config *rest.Config, sink func(*model.Update)) *rest.Config {
	config = rest.CopyConfig(config)
	r := &routes{sink: sink, verifies: !config.Insecure}
	config.Dial = r.dial
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return detouringTransport{r, next} })
	return config
}

// routes makes the connections to the API server.
type routes struct {
	sink     func(*model.Update)
	verifies bool // the server's certificate is checked

	mu      sync.Mutex
	dialled []netip.AddrPort // the latest first, as in peers
	peers   []netip.AddrPort // where requests that succeeded have ended up
}

// dialFunc is a way to the API server. A request's context has it under detourKey, unless it is the ordinary one.
type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

type detourKey struct{}

func (r *routes) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if detour, ok := ctx.Value(detourKey{}).(dialFunc); ok {
		return detour(ctx, network, address)
	}
	dialer := net.Dialer{
		Timeout: dialTimeout, KeepAlive: keepAlive, ControlContext: r.note, Resolver: resolver(r.note),
	}
	return dialer.DialContext(ctx, network, address)
}

type controlFunc = func(ctx context.Context, network, address string, conn syscall.RawConn) error

func resolver(control controlFunc) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: (&net.Dialer{ControlContext: control}).DialContext}
}

// note sees each address before it is dialled. The router on the way is needed too, on no port.
func (r *routes) note(_ context.Context, _, address string, _ syscall.RawConn) error {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	needed := []netip.AddrPort{to}
	if hop, found := direct.NextHop(to.Addr()); found {
		needed = append(needed, netip.AddrPortFrom(hop, 0))
	}
	known := true
	for _, address := range needed {
		known = known && slices.Contains(r.dialled, address)
		r.dialled = toFront(r.dialled, address, keptAddresses)
	}
	if !known {
		var u model.Update
		u.SetAPIServers(r.dialled)
		r.sink(&u)
	}
	return nil
}

// toFront returns a new list that starts with an address.
func toFront(list []netip.AddrPort, first netip.AddrPort, limit int) []netip.AddrPort {
	rest := slices.DeleteFunc(slices.Clone(list), func(a netip.AddrPort) bool { return a == first })
	return append([]netip.AddrPort{first}, rest[:min(len(rest), limit-1)]...)
}

func (r *routes) pastRules(ctx context.Context, network, address string, conn syscall.RawConn) error {
	return errors.Join(r.note(ctx, network, address, conn), direct.Control(ctx, network, address, conn))
}

// dialPastRules goes to the address itself. The name server too may be hidden by a Service, or be behind one.
func (r *routes) dialPastRules(ctx context.Context, network, address string) (conn net.Conn, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	var ips []string
	for _, control := range []controlFunc{r.pastRules, r.note} {
		bounded, cancel := context.WithTimeout(ctx, detourTimeout)
		ips, err = resolver(control).LookupHost(bounded, host)
		cancel()
		if err == nil {
			break
		}
	}
	dialer := net.Dialer{Timeout: detourTimeout, KeepAlive: keepAlive, ControlContext: r.pastRules}
	for _, ip := range ips {
		conn, err = dialer.DialContext(ctx, network, net.JoinHostPort(ip, port))
		if err == nil {
			break
		}
	}
	return conn, err
}

// detours returns the other ways to try. By now an earlier peer's address may be a stranger's,
// so it is tried only if the server must prove who it is.
func (r *routes) detours(req *http.Request) []dialFunc {
	detours := []dialFunc{r.dialPastRules}
	if req.URL.Scheme != "https" || !r.verifies {
		return detours
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, peer := range r.peers {
		detours = append(detours, func(ctx context.Context, network, _ string) (net.Conn, error) {
			return r.dialPastRules(ctx, network, peer.String())
		})
	}
	return detours
}

// remember notes the server behind a connection that works.
func (r *routes) remember(conn net.Conn) {
	from, fromErr := netip.ParseAddrPort(conn.LocalAddr().String())
	to, toErr := netip.ParseAddrPort(conn.RemoteAddr().String())
	if fromErr != nil || toErr != nil {
		return
	}
	peer, err := direct.Peer(from, to)
	if err != nil {
		peer = to // What conntrack does not know was not translated.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.peers = toFront(r.peers, peer, keptPeers)
}

type detouringTransport struct {
	*routes
	next http.RoundTripper
}

// RoundTrip returns the error of the ordinary way, if no way works.
func (t detouringTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, connected, err := t.try(req.Context(), req)
	if connected || err == nil || req.Body != nil {
		return resp, err
	}
	for _, detour := range t.detours(req) {
		resp, connected, detourErr := t.try(context.WithValue(req.Context(), detourKey{}, detour), req)
		if connected {
			klog.FromContext(req.Context()).Error(err, "Reached the API server only past the node's rules. "+
				"Check the Services that claim its address, or its name server's")
			return resp, detourErr
		}
	}
	return nil, err
}

// try reports whether the request got a connection, with TLS one to the right server.
func (t detouringTransport) try(ctx context.Context, req *http.Request) (*http.Response, bool, error) {
	var got atomic.Pointer[httptrace.GotConnInfo]
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { got.Store(&info) }}
	resp, err := t.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(ctx, trace)))
	info := got.Load()
	if info != nil && !info.Reused {
		go t.remember(info.Conn) // Closing a netfilter socket waits for any commit in progress.
	}
	return resp, info != nil, err
}
