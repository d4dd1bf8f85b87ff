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

// SetNodeAddresses adds or replaces the addresses of any of the cluster's Nodes.
func (u *Update) SetNodeAddresses(n *corev1.Node) {
	var addrs []netip.Addr
	for _, a := range n.Status.Addresses {
		if addr, ok := ParseAddr(a.Address); ok {
			addrs = append(addrs, addr)
		}
	}
	u.nodes.set("", n.Name, &addrs)
}

// DeleteNodeAddresses removes those of one Node.
func (u *Update) DeleteNodeAddresses(name string) { u.nodes.set("", name, nil) }

// ReplaceNodeAddresses is ReplaceServices for the addresses of Nodes.
func (u *Update) ReplaceNodeAddresses() { u.nodes.complete = true }

// NodeAddresses returns those of all Nodes.
func (s Snapshot) NodeAddresses() NodeAddresses { return s.nodeAddresses }

// applyNodeAddresses reports whether any has changed.
func (s *Store) applyNodeAddresses(u *Update) bool {
	changed := u.nodes.complete && !s.nodeAddresses.Known
	apply(s.nodes, u.nodes, func(Name, *[]netip.Addr, *[]netip.Addr) { changed = true })
	if !changed {
		return false
	}
	var all []netip.Addr
	for _, node := range s.nodes.All() {
		all = append(all, *node...)
	}
	slices.SortFunc(all, netip.Addr.Compare)
	s.nodeAddresses = NodeAddresses{Known: s.nodeAddresses.Known || u.nodes.complete, Addresses: all}
	return true
}
