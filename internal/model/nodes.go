package model

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// NodeAddresses are the addresses of all the cluster's Nodes.
type NodeAddresses struct {
	// Known is false until there has been a complete list.
	Known     bool
	Addresses []netip.Addr // of both families, sorted
}

// nodeAddresses are those of one Node.
type nodeAddresses struct{ addrs []netip.Addr }

// SetNodeAddresses adds or replaces the addresses of any of the cluster's Nodes.
func (u *Update) SetNodeAddresses(n *corev1.Node) {
	value := &nodeAddresses{}
	for _, a := range n.Status.Addresses {
		if addr, ok := ParseAddr(a.Address); ok {
			value.addrs = append(value.addrs, addr)
		}
	}
	u.nodes = append(u.nodes, change[nodeAddresses]{name: Name{Name: n.Name}, value: value})
}

// DeleteNodeAddresses removes those of one Node.
func (u *Update) DeleteNodeAddresses(name string) {
	u.nodes = append(u.nodes, change[nodeAddresses]{name: Name{Name: name}})
}

// ReplaceNodeAddresses is ReplaceServices for the addresses of Nodes.
func (u *Update) ReplaceNodeAddresses() { u.allNodes = true }

// NodeAddresses returns those of all Nodes.
func (s Snapshot) NodeAddresses() NodeAddresses { return s.nodeAddresses }

// applyNodeAddresses reports whether any has changed.
func (s *Store) applyNodeAddresses(u *Update) bool {
	changed := u.allNodes && !s.nodeAddresses.Known
	apply(s.nodes, u.nodes, u.allNodes, func(Name, *nodeAddresses, *nodeAddresses) { changed = true })
	if !changed {
		return false
	}
	var all []netip.Addr
	for _, node := range s.nodes.All() {
		all = append(all, node.addrs...)
	}
	slices.SortFunc(all, netip.Addr.Compare)
	s.nodeAddresses = NodeAddresses{Known: s.nodeAddresses.Known || u.allNodes, Addresses: all}
	return true
}
