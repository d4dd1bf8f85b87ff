package rules

import (
	"cmp"
	"iter"
	"net/netip"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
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

// Claims yields each frontend of r, which may be nil.
func Claims(r *model.Resolved) iter.Seq2[Frontend, Claim] {
	return func(yield func(Frontend, Claim) bool) {
		if r == nil {
			return
		}
		more := true
		claim := func(p *model.Port, kind Kind, port uint16, addrs ...netip.Addr) {
			for _, addr := range addrs {
				more = more && (port == 0 || yield(Frontend{addr, port, p.Protocol, kind == HealthCheck}, Claim{r, p, kind}))
			}
		}
		for i := range r.Ports {
			p := &r.Ports[i]
			claim(p, ClusterIP, p.Port, r.ClusterIP)
			claim(p, ExternalIP, p.Port, r.ExternalIPs...)
			claim(p, LoadBalancer, p.Port, r.LoadBalancerIPs...)
			claim(p, NodePort, p.NodePort, netip.Addr{})
		}
		claim(healthCheckPort, HealthCheck, r.Service.HealthCheckPort, netip.Addr{})
	}
}

var healthCheckPort = &model.Port{ServicePort: model.ServicePort{Protocol: model.TCP}}

// compareClaims puts the winner first. An externalIP is free text, so it must
// never take a ClusterIP from its owner.
func compareClaims(a, b Claim) int {
	return cmp.Or(
		model.TrueFirst(a.Kind == ClusterIP, b.Kind == ClusterIP),
		model.TrueFirst(len(a.Port.Cluster) > 0, len(b.Port.Cluster) > 0),
		cmp.Compare(a.Service.Created, b.Service.Created),
		model.CompareNames(a.Service.Name, b.Service.Name),
		cmp.Compare(a.Kind, b.Kind),
		cmp.Compare(a.Port.Name, b.Port.Name),
	)
}

// The dispatch trees. A frontend has a rule in some of them.
type treeID uint8

const (
	natAddresses treeID = iota
	natNodePorts
	filterInternal
	filterExternal
	filterNodePorts
	filterFirewall
	filterHealthChecks
	treeCount
)

// frontendRules returns a frontend's rule for each tree, or "" for none.
func frontendRules(o Options, f Frontend, c Claim) (rules [treeCount]string) {
	match, name := leafMatch(f), portName(c.Service.Name, c.Port.ServicePort)
	suffix := hash(portID(c.Service.Name, c.Port.ServicePort))
	natTree, filterTree, local := natAddresses, filterExternal, c.Service.ExternalLocal
	target, onNode := externalPrefix+suffix, ""
	switch c.Kind {
	case HealthCheck:
		rules[filterHealthChecks] = match + o.comment(name, "health check") + "-j ACCEPT"
		return rules
	case ClusterIP:
		filterTree, local, target = filterInternal, c.Service.InternalLocal, ClusterPrefix+suffix
		if local {
			target = LocalPrefix + suffix
		}
	case NodePort:
		natTree, filterTree, onNode = natNodePorts, filterNodePorts, "-m addrtype --dst-type LOCAL "
	}

	if len(c.Port.Cluster) == 0 {
		rules[filterTree] = match + onNode + o.comment(name, "has no endpoints") + reject(o, f.Protocol)
		if filterTree == filterExternal { // OUTPUT does not lead to that tree.
			rules[filterInternal] = rules[filterTree]
		}
		return rules
	}
	if local && len(c.Port.Local) == 0 {
		rules[filterTree] = match + onNode + o.comment(name, "has no local endpoints") + "-j DROP"
		if c.Kind == ClusterIP {
			return rules
		}
	}
	if c.Kind == LoadBalancer && guarded(c.Resolved) {
		target = firewallPrefix + suffix
		rules[filterFirewall] = match + o.comment(name, "source not allowed") + "-j DROP"
	}
	rules[natTree] = match + o.comment(name, c.Kind.String()) + "-j " + target
	return rules
}

// reject answers TCP with a reset, because the kernel rate-limits ICMP and most
// of a burst of connects would time out.
func reject(o Options, protocol model.Protocol) string {
	switch {
	case protocol == model.TCP:
		return "-j REJECT --reject-with tcp-reset"
	case o.Family == ipfamily.IPv6:
		return "-j REJECT --reject-with icmp6-port-unreachable"
	}
	return "-j REJECT --reject-with icmp-port-unreachable"
}
