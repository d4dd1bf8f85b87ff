package model

import (
	"cmp"
	"net/netip"
	"slices"
)

// candidate is an endpoint of one Service port.
type candidate struct {
	*Endpoint
	port  uint16
	local bool
}

func (c candidate) target() netip.AddrPort { return netip.AddrPortFrom(c.Addr, c.port) }
func (c candidate) ready() bool            { return c.Ready }
func (c candidate) draining() bool         { return c.Serving && c.Terminating }
func (c candidate) usable() bool           { return c.Ready || c.draining() }
func (c candidate) serving() bool          { return c.Ready || c.Serving }
func (c candidate) isLocal() bool          { return c.local }

func (p ServicePort) matches(s SlicePort) bool { return p.key() == s.key() }

// listing is one slice's endpoints for a Service port, with their target port.
type listing struct {
	endpoints []Endpoint
	port      uint16
}

// listings returns what the slices have for each of the Service's ports, in their order.
func (s *Service) listings(from []*Slice) [][]listing {
	byPort := make([][]listing, len(s.Ports))
	for _, slice := range from {
		for _, p := range slice.Ports {
			if i, found := s.indexOf(p.key()); found && len(slice.Endpoints) > 0 {
				byPort[i] = append(byPort[i], listing{slice.Endpoints, p.Port})
			}
		}
	}
	return byPort
}

// candidates merges a port's endpoints.
func candidates(from []listing, v Viewpoint) []candidate {
	size, here := 0, idOfNode(v.NodeName)
	for _, l := range from {
		size += len(l.endpoints)
	}
	all := make([]candidate, 0, size)
	for _, l := range from {
		for i := range l.endpoints {
			ep := &l.endpoints[i]
			all = append(all, candidate{ep, l.port, here != noNode && ep.Node == here})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int {
		if c := a.target().Compare(b.target()); c != 0 {
			return c
		}
		return compareCopies(a, b)
	})
	return slices.CompactFunc(all, func(a, b candidate) bool { return a.target() == b.target() })
}

// compareCopies puts the better copy of one endpoint first. The order is total,
// so the winner does not depend on which slice came first.
func compareCopies(a, b candidate) int {
	return cmp.Or(
		TrueFirst(a.Ready, b.Ready),
		TrueFirst(a.usable(), b.usable()),
		TrueFirst(a.Serving, b.Serving),
		TrueFirst(!a.Terminating, !b.Terminating),
		TrueFirst(a.local, b.local),
		TrueFirst(a.Node == noNode, b.Node == noNode),
		a.Hints.compare(b.Hints),
		cmp.Compare(b.Weight, a.Weight),
	)
}

// TrueFirst orders true before false.
func TrueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// choose picks a port's endpoints from those that are alive. A Local policy has
// nowhere else to go, so it falls back on the local ones that are not.
func choose(port ServicePort, all, alive []candidate, v Viewpoint) Port {
	cluster, local, serving := clusterSet(alive, v), localSet(alive), filter(alive, candidate.serving)
	lostLocal := len(alive) < len(all) &&
		(len(local) == 0 || !local[0].Ready && slices.ContainsFunc(localSet(all), candidate.ready))
	if lostLocal {
		local = localSet(all)
		serving = slices.Concat(serving, local) // None of them is alive, so none is there twice.
		slices.SortFunc(serving, func(a, b candidate) int { return a.target().Compare(b.target()) })
	}
	p := Port{ServicePort: port, Serving: targets(serving), Local: targets(local), Given: givenWeights(all)}
	p.Cluster = p.Serving
	if len(cluster) != len(serving) {
		p.Cluster = targets(cluster)
	}
	return p
}

func clusterSet(all []candidate, v Viewpoint) []candidate {
	ready := wanted(filter(all, candidate.ready))
	if len(ready) == 0 {
		return wanted(filter(all, candidate.draining))
	}
	if set := hinted(ready, (*Hints).nodes, v.NodeName); len(set) > 0 {
		return set
	}
	if set := hinted(ready, (*Hints).zones, v.Zone); len(set) > 0 {
		return set
	}
	return ready
}

// hinted returns the endpoints meant for here, or none unless all have hints.
func hinted(ready []candidate, hints func(*Hints) []string, here string) []candidate {
	if here == "" || slices.ContainsFunc(ready, func(c candidate) bool { return len(hints(c.Hints)) == 0 }) {
		return nil
	}
	return filter(ready, func(c candidate) bool { return slices.Contains(hints(c.Hints), here) })
}

func localSet(all []candidate) []candidate { return wanted(inUse(filter(all, candidate.isLocal))) }

func targets(set []candidate) []netip.AddrPort {
	if len(set) == 0 {
		return nil
	}
	out := make([]netip.AddrPort, len(set))
	for i, c := range set {
		out[i] = c.target()
	}
	return out
}
