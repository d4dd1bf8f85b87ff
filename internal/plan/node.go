package plan

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Node is the node's configuration in one IP family: all that verdicts depend
// on besides the Services.
type Node struct {
	Policy
	Viewpoint model.Viewpoint
	Addresses []netip.Addr // the node's own, sorted
	NodePorts NodePortAddresses
	// ServiceCIDRs are the ranges of ClusterIPs. They are known only with GuardsClusterIPs.
	ServiceCIDRs []netip.Prefix
	// Cluster has the addresses of all Nodes. They are known only with MakesAddressesLocal.
	Cluster    model.NodeAddresses
	APIServers APIServers
}

// Policy is the part of a Node that can shape the rules of every Service. It is
// comparable, so that a data plane can tell when to render them all again.
type Policy struct {
	Family ipfamily.Family
	Behavior
	MasqueradeAll bool
	MasqueradeBit int
	Pods          Detector
	NodeIP        netip.Addr
	// LocalhostNodePorts serves NodePorts on 127.0.0.0/8, and guards that range.
	LocalhostNodePorts bool
}

// Detector tells traffic from pods, by its source or by the interface that it
// came in on. The zero Detector cannot tell.
type Detector struct {
	Prefix    netip.Prefix
	Interface string // a name, or a prefix followed by "+"
}

// CanTell reports whether the Detector has anything to go by.
func (d Detector) CanTell() bool { return d.Interface != "" || d.Prefix.IsValid() }

// IsPod reports whether a packet from source, which came in on that interface, is a pod's.
func (d Detector) IsPod(source netip.Addr, arrival string) bool {
	if d.Interface == "" {
		return d.Prefix.Bits() == 0 || d.Prefix.Contains(source)
	}
	prefix, wild := strings.CutSuffix(d.Interface, "+")
	return arrival == prefix || wild && strings.HasPrefix(arrival, prefix)
}

// NodePortAddresses says on which of the node's addresses NodePorts are served.
type NodePortAddresses struct {
	All  bool
	Only []netip.Addr
	// Unrestricted says that Only stands for All. Health-check ports then still listen on any address.
	Unrestricted bool
}

// ListNodePorts names each address that serves NodePorts. That is needed where the
// kernel takes the addresses of Services for the node's own.
func (n *Node) ListNodePorts() {
	if n.NodePorts.All {
		n.NodePorts = NodePortAddresses{Only: n.NodePortList(), Unrestricted: true}
	}
}

// IsLocal reports whether an address is the node's own.
func (n *Node) IsLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(n.Addresses, addr)
}

// ServesNodePorts reports whether NodePorts answer on one of the node's addresses.
func (n *Node) ServesNodePorts(addr netip.Addr) bool {
	if n.NodePorts.All {
		return !addr.IsLoopback() || n.LocalhostNodePorts
	}
	return slices.Contains(n.NodePorts.Only, addr)
}

// NodePortList returns each of the node's addresses on which NodePorts answer.
func (n *Node) NodePortList() []netip.Addr {
	return slices.DeleteFunc(slices.Clone(n.Addresses), func(addr netip.Addr) bool { return !n.ServesNodePorts(addr) })
}
