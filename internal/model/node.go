package model

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/ipfamily"
)

const taintToBeDeleted = "ToBeDeletedByClusterAutoscaler"

// Node holds what a proxy needs of its own Node.
type Node struct {
	Zone     string
	IPs      []netip.Addr // the primary address, then the other family's
	PodCIDRs []netip.Prefix
	Leaving  bool // being deleted: load balancers should drain it
}

// NewNode returns nil for nil.
func NewNode(in *corev1.Node) *Node {
	if in == nil {
		return nil
	}
	cidrs := in.Spec.PodCIDRs
	if len(cidrs) == 0 {
		cidrs = []string{in.Spec.PodCIDR}
	}
	return &Node{
		Zone:     in.Labels[corev1.LabelTopologyZone],
		IPs:      nodeIPs(in.Status.Addresses),
		PodCIDRs: parsePrefixes(cidrs),
		Leaving: in.DeletionTimestamp != nil ||
			slices.ContainsFunc(in.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taintToBeDeleted }),
	}
}

// After returns what is known of the Node once n follows last. Either may be nil.
// A Node that is deleted, or that loses its address in a family, as it does while a
// cloud controller starts, is still the same machine at the same address.
func (n *Node) After(last *Node) *Node {
	if n == nil || last == nil {
		return cmp.Or(n, last)
	}
	known := *n
	known.IPs = slices.Concat(n.IPs, filter(last.IPs, func(ip netip.Addr) bool {
		return len(AddrsOf(n.IPs, ipfamily.Of(ip))) == 0
	}))
	return &known
}

func nodeIPs(addresses []corev1.NodeAddress) []netip.Addr {
	var ips []netip.Addr
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, a := range addresses {
			if ip, ok := ParseAddr(a.Address); ok && a.Type == kind && len(AddrsOf(ips, ipfamily.Of(ip))) == 0 {
				ips = append(ips, ip)
			}
		}
	}
	return ips
}
