// Package healthport serves each Service's healthCheckNodePort, with kube-proxy's
// bodies, headers and status codes.
package healthport

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/httpserver"
)

// portConnections is shared by all ports of both families, as the process's
// descriptors are.
var portConnections = httpserver.NewPool()

// PortsConfig configures the healthCheckNodePort servers of one IP family.
type PortsConfig struct {
	// Network is "tcp4" or "tcp6".
	Network string
	// ProxyHealthy reports whether /livez would pass. Every request calls it.
	ProxyHealthy func() bool
	// OnListenError, if set, is told when a port starts failing to bind (Ports
	// logs that itself). It must not call back into Ports.
	OnListenError func(service types.NamespacedName, port uint16, err error)
}

// Ports serves the healthCheckNodePorts of one IP family. It listens nowhere
// until SetAddresses is called, and belongs to one goroutine.
type Ports struct {
	config    PortsConfig
	logger    klog.Logger
	addresses []netip.Addr
	byNumber  map[uint16]*port
	failing   map[*port]struct{}
}

// answer is what a port says.
type answer struct {
	service        types.NamespacedName
	localEndpoints int
}

type port struct {
	number    uint16
	answer    atomic.Pointer[answer]
	listeners map[netip.Addr]listener
}

type listener struct {
	socket net.Listener
	server *http.Server
}

// NewPorts returns an empty set that logs to ctx's logger. Close releases it.
func NewPorts(ctx context.Context, config PortsConfig) *Ports {
	return &Ports{config, klog.FromContext(ctx), nil, map[uint16]*port{}, map[*port]struct{}{}}
}

// SetAddresses moves every port to these addresses. The unspecified address
// stands for all of them.
func (p *Ports) SetAddresses(addresses []netip.Addr) {
	addresses = slices.Compact(slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare))
	if i := slices.IndexFunc(addresses, netip.Addr.IsUnspecified); i >= 0 {
		addresses = addresses[i : i+1]
	}
	if slices.Equal(addresses, p.addresses) {
		return
	}
	p.addresses = addresses
	for _, pt := range p.byNumber {
		pt.closeExcept(addresses)
		p.listen(pt)
	}
}

// Set makes a port answer for a Service, in place of any other.
func (p *Ports) Set(service types.NamespacedName, number uint16, localEndpoints int) {
	pt := p.byNumber[number]
	if pt == nil {
		pt = &port{number: number, listeners: map[netip.Addr]listener{}}
		p.byNumber[number] = pt
	}
	if old := pt.answer.Swap(&answer{service, localEndpoints}); old == nil || old.service != service {
		delete(p.failing, pt) // A failure is news to this Service.
		p.listen(pt)
	}
}

// Delete frees a port.
func (p *Ports) Delete(number uint16) {
	if pt := p.byNumber[number]; pt != nil {
		pt.closeExcept(nil)
		delete(p.byNumber, number)
		delete(p.failing, pt)
	}
}

// Retry tries the binds that have failed again.
func (p *Ports) Retry() {
	for pt := range p.failing {
		p.listen(pt)
	}
}

// Close frees every port and ends its connections.
func (p *Ports) Close() {
	p.SetAddresses(nil)
}

// listen opens the sockets that pt lacks, and reports the first failure of a streak.
func (p *Ports) listen(pt *port) {
	var failures error
	for _, address := range p.addresses {
		if _, open := pt.listeners[address]; open {
			continue
		}
		socket, err := net.Listen(p.config.Network, netip.AddrPortFrom(address, pt.number).String())
		if err != nil {
			failures = errors.Join(failures, err)
			continue
		}
		server := portConnections.NewServer(p.handler(pt))
		pt.listeners[address] = listener{socket, server}
		go func() { _ = server.Serve(socket) }() // It retries what can pass, and ends when closed.
	}
	if failures == nil {
		delete(p.failing, pt)
		return
	}
	if _, reported := p.failing[pt]; reported {
		return
	}
	p.failing[pt] = struct{}{}
	service := pt.answer.Load().service
	p.logger.Error(failures, "Cannot serve a healthCheckNodePort; retrying", "service", service, "port", pt.number)
	if p.config.OnListenError != nil {
		p.config.OnListenError(service, pt.number, failures)
	}
}

type serviceBody struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints      int  `json:"localEndpoints"`
	ServiceProxyHealthy bool `json:"serviceProxyHealthy"`
}

func (p *Ports) handler(pt *port) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		answer := pt.answer.Load()
		b := serviceBody{LocalEndpoints: answer.localEndpoints, ServiceProxyHealthy: p.config.ProxyHealthy()}
		b.Service.Namespace, b.Service.Name = answer.service.Namespace, answer.service.Name
		w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(b.LocalEndpoints))
		body, err := json.MarshalIndent(b, "", "\t")
		httpserver.ReplyHealth(w, b.LocalEndpoints > 0 && b.ServiceProxyHealthy, body, err)
	}
}

func (pt *port) closeExcept(keep []netip.Addr) {
	for address, l := range pt.listeners {
		if slices.Contains(keep, address) {
			continue
		}
		_ = l.server.Close()
		_ = l.socket.Close() // The server does not know the socket until Serve has started.
		delete(pt.listeners, address)
	}
}
