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
	byService    map[Name][]SlicePort
	users        map[HostPort]int
}

// NewHostPorts takes the prefixes that cover the cluster's pods, if they are known.
func NewHostPorts(clusterCIDRs []netip.Prefix) *HostPorts {
	return &HostPorts{clusterCIDRs: clusterCIDRs, byService: map[Name][]SlicePort{}, users: map[HostPort]int{}}
}

// Follow takes in what Store.Apply returned. For each port that came or went, its
// result says whether it is needed now.
func (h *HostPorts) Follow(store *Store, changes []Change) map[HostPort]bool {
	before := map[HostPort]bool{}
	if pods := h.podPrefixes(store.Node()); !slices.Equal(pods, h.pods) {
		h.pods = pods
		for name := range store.byService.All() {
			h.update(name, store.Entry(name), before)
		}
	}
	for i, c := range changes {
		if i == 0 || c.Service != changes[i-1].Service {
			h.update(c.Service, store.Entry(c.Service), before)
		}
	}
	changed := map[HostPort]bool{}
	for port, was := range before {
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
	return filter(slices.Concat(h.clusterCIDRs, node.PodCIDRs), func(p netip.Prefix) bool { return !slices.ContainsFunc(node.IPs, p.Contains) })
}

// update notes in before whether each port that it touches first was needed.
func (h *HostPorts) update(name Name, e Entry, before map[HostPort]bool) {
	old := h.byService[name]
	current := h.portsOf(e, old)
	if slices.Equal(old, current) {
		return
	}
	count := func(ports []SlicePort, delta int) {
		for _, p := range ports {
			port := HostPort{p.Protocol, p.Port}
			if _, noted := before[port]; !noted {
				before[port] = h.users[port] > 0
			}
			if h.users[port] += delta; h.users[port] == 0 {
				delete(h.users, port)
			}
		}
	}
	count(old, -1)
	count(current, +1)
	if h.byService[name] = current; len(current) == 0 {
		delete(h.byService, name)
	}
}

// portsOf reads the slices first, as only they give a named port's number. They
// count without a Service too, which may be another proxy's. For a port without
// endpoints it takes the Service's number, or else the one that it last had.
func (h *HostPorts) portsOf(e Entry, old []SlicePort) (ports []SlicePort) {
	onHost := func(ep Endpoint) bool { return !Covers(h.pods, ep.Addr) }
	add := func(p SlicePort) {
		if !slices.Contains(ports, p) {
			ports = append(ports, p)
		}
	}
	for _, s := range e.Slices {
		if slices.ContainsFunc(s.Endpoints, onHost) {
			for _, p := range s.Ports {
				add(p)
			}
		}
	}
	if e.Service == nil {
		return ports
	}
	for _, port := range e.Service.Ports {
		switch {
		case slices.ContainsFunc(e.Slices, func(s *Slice) bool { return len(s.Endpoints) > 0 && slices.ContainsFunc(s.Ports, port.matches) }):
		case port.TargetPort != 0:
			add(SlicePort{port.Name, port.Protocol, port.TargetPort})
		default:
			for _, p := range filter(old, port.matches) {
				add(p)
			}
		}
	}
	return ports
}
