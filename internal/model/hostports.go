package model

import (
	"net/netip"
	"slices"
)

// HostPort is a port on the node itself.
type HostPort struct {
	Protocol Protocol
	Port     uint16
}

// HostPorts knows the target ports that a pod on the host's network may need to
// bind on this node, in either family. Such a pod may be between two runs, or be
// scheduled here next, so a port counts unless all its endpoints are known to have
// networks of their own. It is not safe for concurrent use.
type HostPorts struct {
	clusterCIDRs []netip.Prefix
	pods         []netip.Prefix // hold no node's address

	filled  map[portOf]int       // how many slices have endpoints for a port
	awaited map[Name][]SlicePort // the target ports of a Service's ports that have no endpoints
	users   map[HostPort]int     // how many slices and awaited ports need a port
	before  map[HostPort]bool    // whether each port that this Follow has touched was needed
}

// portOf is one port of one Service.
type portOf struct {
	service Name
	portKey
}

// NewHostPorts takes the prefixes that cover the cluster's pods, if they are known.
func NewHostPorts(clusterCIDRs []netip.Prefix) *HostPorts {
	return &HostPorts{
		clusterCIDRs: clusterCIDRs, filled: map[portOf]int{}, awaited: map[Name][]SlicePort{},
		users: map[HostPort]int{},
	}
}

// Follow takes in what Store.Apply returned. For each port that came or went, its
// result says whether it is needed now.
func (h *HostPorts) Follow(store *Store, changes []Change) map[HostPort]bool {
	h.before = map[HostPort]bool{}
	left := map[Name][]SlicePort{} // for each Service that changed, the host ports of the slices that it had
	for _, c := range changes {
		left[c.Service] = append(left[c.Service], h.onHost(c.removed)...)
		h.countSlice(c.removed, -1)
		h.countSlice(c.added, +1)
	}
	for name, ports := range left {
		service, _ := store.services.Get(name)
		h.await(name, service, ports)
	}
	if pods := h.podPrefixes(store.Node()); !slices.Equal(pods, h.pods) {
		for s := range store.byService.All() {
			h.count(h.onHost(s), -1)
		}
		h.pods = pods
		for s := range store.byService.All() {
			h.count(h.onHost(s), +1)
		}
	}
	changed := map[HostPort]bool{}
	for port, was := range h.before {
		if needed := h.users[port] > 0; needed != was {
			changed[port] = needed
		}
	}
	return changed
}

// Needed returns every port that is needed now, in the form of Follow.
func (h *HostPorts) Needed() map[HostPort]bool {
	needed := make(map[HostPort]bool, len(h.users))
	for port := range h.users {
		needed[port] = true
	}
	return needed
}

// podPrefixes leaves out a prefix that covers the node too, as a cloud network's may.
func (h *HostPorts) podPrefixes(node *Node) []netip.Prefix {
	if node == nil {
		return nil
	}
	return filter(slices.Concat(h.clusterCIDRs, node.PodCIDRs), func(p netip.Prefix) bool {
		return !slices.ContainsFunc(node.IPs, p.Contains)
	})
}

// onHost returns the ports of a slice, which may be nil, if one of its pods may be on the host's network.
func (h *HostPorts) onHost(s *Slice) []SlicePort {
	if s == nil || !slices.ContainsFunc(s.Endpoints, func(ep Endpoint) bool { return !Covers(h.pods, ep.Addr) }) {
		return nil
	}
	return s.Ports
}

// countSlice counts a slice even without its Service, which may be another proxy's.
func (h *HostPorts) countSlice(s *Slice, delta int) {
	if s == nil || len(s.Endpoints) == 0 {
		return
	}
	h.count(h.onHost(s), delta)
	for _, p := range s.Ports {
		addCount(h.filled, portOf{s.Service, p.key()}, delta)
	}
}

func (h *HostPorts) count(ports []SlicePort, delta int) {
	for _, p := range ports {
		port := HostPort{p.Protocol, p.Port}
		if _, noted := h.before[port]; !noted {
			h.before[port] = h.users[port] > 0
		}
		addCount(h.users, port, delta)
	}
}

func addCount[K comparable](counts map[K]int, key K, delta int) {
	counts[key] += delta
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// await counts the ports without endpoints of a Service, which may be nil. Only
// slices give a named port's number, so such a port keeps those that it last had.
func (h *HostPorts) await(name Name, service *Service, left []SlicePort) {
	old := h.awaited[name]
	h.count(old, -1)
	delete(h.awaited, name)
	if service == nil {
		return
	}
	last := map[portKey][]SlicePort{}
	for _, p := range distinct(slices.Concat(old, left)) {
		last[p.key()] = append(last[p.key()], p)
	}
	var ports []SlicePort
	for _, port := range service.Ports {
		switch {
		case h.filled[portOf{name, port.key()}] > 0:
		case port.TargetPort != 0:
			ports = append(ports, SlicePort{port.Name, port.Protocol, port.TargetPort})
		default:
			ports = append(ports, last[port.key()]...)
		}
	}
	if len(ports) > 0 {
		h.awaited[name] = ports
		h.count(ports, +1)
	}
}
