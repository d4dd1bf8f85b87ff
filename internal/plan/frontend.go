package plan

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/model"
)

// Frontend is something that clients connect to.
type Frontend struct {
	Addr     netip.Addr // unset for a port on the node's own addresses
	Port     uint16
	Protocol model.Protocol
	// HealthCheck marks a healthCheckNodePort, which the proxy itself answers.
	HealthCheck bool
}

// String returns "192.0.2.1:80/TCP", or "30080/TCP" for a port of the node.
func (f Frontend) String() string {
	where := strconv.Itoa(int(f.Port))
	if f.Addr.IsValid() {
		where = netip.AddrPortFrom(f.Addr, f.Port).String()
	}
	return where + "/" + strings.ToUpper(f.Protocol.String())
}

// Compare orders by address, port and protocol. The node's own ports come first.
func (f Frontend) Compare(other Frontend) int {
	if c := f.Addr.Compare(other.Addr); c != 0 {
		return c
	}
	return cmp.Or(cmp.Compare(f.Port, other.Port), cmp.Compare(f.Protocol, other.Protocol),
		model.TrueFirst(other.HealthCheck, f.HealthCheck))
}

// Kind is the way in which a Service exposes a Frontend.
type Kind uint8

// The kinds. Of two claims by one port, the earlier kind wins.
const (
	ClusterIP Kind = iota
	ExternalIP
	LoadBalancer
	NodePort
	HealthCheck
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "ExternalIP", "LoadBalancer", "NodePort", "HealthCheck"}[k]
}

// Claim is a Service port's wish for a Frontend.
type Claim struct {
	*model.Resolved
	Port *model.Port // empty for a health check
	Kind Kind
}

// Restricted reports whether only the sources in SourceRanges may connect.
func (c Claim) Restricted() bool { return c.Kind == LoadBalancer && c.RestrictsSources }

// LocalPolicy reports whether the traffic policy for this kind of frontend is Local.
func (c Claim) LocalPolicy() bool {
	if c.Kind == ClusterIP {
		return c.InternalLocal(c.Port)
	}
	return c.Service.ExternalLocal
}

// Claims yields each frontend of r, which may be nil.
func Claims(r *model.Resolved) iter.Seq2[Frontend, Claim] {
	return func(yield func(Frontend, Claim) bool) {
		if r == nil {
			return
		}
		// claim reports whether the caller wants more.
		claim := func(p *model.Port, kind Kind, port uint16, addrs ...netip.Addr) bool {
			for _, addr := range addrs {
				exempt := len(p.Cluster) == 0 && kind != ClusterIP &&
					slices.Contains(r.APIServers, netip.AddrPortFrom(addr, port))
				f := Frontend{addr, port, p.Protocol, kind == HealthCheck}
				if port != 0 && !exempt && !yield(f, Claim{r, p, kind}) {
					return false
				}
			}
			return true
		}
		for i := range r.Ports {
			p := &r.Ports[i]
			more := claim(p, ClusterIP, p.Port, r.ClusterIP) && claim(p, ExternalIP, p.Port, r.ExternalIPs...) &&
				claim(p, LoadBalancer, p.Port, r.LoadBalancerIPs...) && claim(p, NodePort, p.NodePort, netip.Addr{})
			if !more {
				return
			}
		}
		claim(healthCheckPort, HealthCheck, r.Service.HealthCheckPort, netip.Addr{})
	}
}

var healthCheckPort = &model.Port{ServicePort: model.ServicePort{Protocol: model.TCP}}

// rank sorts a frontend's claims, the winner first.
//
// An externalIP is free text, so it never takes an address from the Service that
// was given it as its ClusterIP or its load balancer's. Between equals, an empty
// Service gives way to one that can serve, unless it restricts sources: the
// address would then be open to all whenever its owner is scaled to zero.
func rank(claims []Claim) {
	inUse := func(c Claim) bool { return len(c.Port.Cluster) > 0 || c.Restricted() }
	slices.SortFunc(claims, func(a, b Claim) int {
		return cmp.Or(
			model.TrueFirst(a.Kind == ClusterIP, b.Kind == ClusterIP),
			model.TrueFirst(a.Kind == LoadBalancer, b.Kind == LoadBalancer),
			model.TrueFirst(inUse(a), inUse(b)),
			cmp.Compare(a.Service.Created, b.Service.Created),
			model.CompareNames(a.Service.Name, b.Service.Name),
			cmp.Compare(a.Kind, b.Kind),
			cmp.Compare(a.Port.Name, b.Port.Name),
		)
	})
}
