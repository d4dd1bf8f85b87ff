package api

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice/sluice/internal/host/direct"
	"github.com/sluice/sluice/internal/model"
)

const (
	// detourTimeout bounds each look-up and each connect past the rules.
	detourTimeout = 3 * time.Second
	// keptAddresses bounds what is remembered of a name whose addresses keep changing.
	keptAddresses = 64
)

type (
	dialFunc    = func(ctx context.Context, network, address string) (net.Conn, error)
	controlFunc = func(ctx context.Context, network, address string, conn syscall.RawConn) error
)

// routes makes connections through the node's Service rules, or past them.
// It tells sink of the addresses that it dials.
type routes struct {
	sink func(*model.Update)

	mu      sync.Mutex
	dialled []netip.AddrPort // the latest first
}

// dial goes the ordinary way, since the server may be behind a Service on purpose.
func (r *routes) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{
		Timeout: dialTimeout, KeepAlive: keepAlive, ControlContext: r.note, Resolver: resolver(r.note),
	}
	return dialer.DialContext(ctx, network, address)
}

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

// peerOf returns where the node's rules have sent a connection.
func peerOf(conn net.Conn) netip.AddrPort {
	from, _ := netip.ParseAddrPort(conn.LocalAddr().String()) // Both ends of a TCP connection have this form.
	to, _ := netip.ParseAddrPort(conn.RemoteAddr().String())
	if peer, err := direct.Peer(from, to); err == nil {
		return peer
	}
	return to // What conntrack does not know was not translated.
}
