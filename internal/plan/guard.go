package plan

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
)

// Guards reports whether a frontend of this kind makes its address a guarded one.
//
// An externalIP or a load balancer's address may really be a machine's. To take it
// for a Service's alone would cut this node off from that machine.
func (n *Node) Guards(addr netip.Addr, kind Kind) bool {
	if !n.MakesAddressesLocal() {
		return n.GuardsClusterIPs() && kind == ClusterIP
	}
	_, ofNode := slices.BinarySearchFunc(n.Cluster.Addresses, addr, netip.Addr.Compare)
	switch {
	case ofNode, n.APIServers.Has(addr), !addr.IsGlobalUnicast():
		return false
	case kind == ClusterIP: // Once it is known to be no Node's, it stays the Service's even if a cache binds it.
		return n.Cluster.Known || !n.IsLocal(addr)
	}
	return n.Cluster.Known && !n.IsLocal(addr)
}

// Guarded reports whether an address refuses connections that are no frontend's.
// With MakesAddressesLocal, these are the addresses that are local.
func (p *Plan) Guarded(addr netip.Addr) bool {
	if addr.IsValid() && p.Node.Guard != GuardNothing {
		for _, claim := range p.FrontendsAt(addr) {
			if p.Node.Guards(addr, claim.Kind) {
				return true
			}
		}
	}
	return false
}

// unserved says what becomes of a connection that no frontend takes.
func (p *Plan) unserved(f Frontend) Action {
	if !p.Guarded(f.Addr) {
		if model.Covers(p.Node.ServiceCIDRs, f.Addr) {
			return Drop
		}
		return Ignore
	}
	_, healthCheck := p.Winner(Frontend{Port: f.Port, Protocol: f.Protocol, HealthCheck: true})
	if healthCheck && p.Node.MakesAddressesLocal() {
		return Ignore
	}
	return Reject
}

// SetNode replaces the Node, and touches the frontends that gain or lose their guard by that.
func (p *Plan) SetNode(n Node) {
	old := p.Node
	p.Node = n
	sameOwners := old.Cluster.Known == n.Cluster.Known && slices.Equal(old.Cluster.Addresses, n.Cluster.Addresses) &&
		slices.Equal(old.Addresses, n.Addresses) && slices.Equal(old.APIServers, n.APIServers)
	if old.Guard == n.Guard && (sameOwners || !n.MakesAddressesLocal()) {
		return
	}
	for f, claim := range p.Frontends() {
		if old.Guards(f.Addr, claim.Kind) != n.Guards(f.Addr, claim.Kind) {
			p.touched[f] = true
		}
	}
}
