package model

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// This file leads from an endpoint's address back to its Services. It keeps no index:
// that would cost megabytes on every node, and only an endpoint in trouble is looked up.

// Use is a Service port's use of one address.
type Use struct {
	Service *Service
	Port    ServicePort
	Member
	// Siblings are the other endpoints that the port's new connections can go to.
	Siblings []Member
}

// Member is an endpoint of a Service port.
type Member struct {
	Endpoint netip.AddrPort
	Local    bool
}

// ServicesAt returns the Services that have a serving endpoint at an address, sorted.
func (s Snapshot) ServicesAt(addr netip.Addr) (names []Name) {
	for slice := range s.byService.All() {
		if slice.serves(addr) {
			names = append(names, slice.Service)
		}
	}
	return slices.Compact(names)
}

// Serves reports whether the Service has a serving endpoint at an address.
func (e Entry) Serves(addr netip.Addr) bool {
	return e.Service != nil && slices.ContainsFunc(e.Slices, func(s *Slice) bool { return s.serves(addr) })
}

func (s *Slice) serves(addr netip.Addr) bool {
	for i := range s.Endpoints {
		if e := &s.Endpoints[i]; e.Addr == addr && (e.Ready || e.Serving) {
			return true
		}
	}
	return false
}

// Uses returns the ports of the Service that are served at an address, as one node sees them.
func (e Entry) Uses(addr netip.Addr, nodeName string) (uses []Use) {
	if e.Service == nil {
		return nil
	}
	for i, listed := range e.Service.listings(e.usedSlices(ipfamily.Of(addr))) {
		all := candidates(listed, Viewpoint{NodeName: nodeName})
		var siblings []Member
		for _, c := range inUse(all) {
			if c.Addr != addr {
				siblings = append(siblings, Member{c.target(), c.local})
			}
		}
		for _, c := range all {
			if c.Addr == addr && c.serving() {
				uses = append(uses, Use{e.Service, e.Service.Ports[i], Member{c.target(), c.local}, siblings})
			}
		}
	}
	return uses
}

// Places returns the pod and the node at each address of the Service.
func (e Entry) Places() map[netip.Addr]report.Place {
	places := map[netip.Addr]report.Place{}
	for _, s := range e.Slices {
		pods := s.pods
		for _, endpoint := range s.Endpoints {
			place := report.Place{Node: endpoint.Node.name()}
			place.Pod, pods, _ = strings.Cut(pods, podSeparator)
			// A new pod can have the address of one that has ended.
			if _, taken := places[endpoint.Addr]; !taken || endpoint.Ready {
				places[endpoint.Addr] = place
			}
		}
	}
	return places
}
