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

func (p ServicePort) matches(s SlicePort) bool { return s.Name == p.Name && s.Protocol == p.Protocol }

// candidates merges the port's endpoints from slices of the viewpoint's family.
func candidates(from []*Slice, port ServicePort, v Viewpoint) []candidate {
	var all []candidate
	here := idOfNode(v.NodeName)
	for _, s := range from {
		for _, p := range s.Ports {
			if !port.matches(p) {
				continue
			}
			all = slices.Grow(all, len(s.Endpoints))
			for i := range s.Endpoints {
				ep := &s.Endpoints[i]
				all = append(all, candidate{ep, p.Port, here != 0 && ep.Node == here})
			}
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
		TrueFirst(a.Node == 0, b.Node == 0),
		a.Hints.compare(b.Hints),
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

func choose(port ServicePort, all []candidate, v Viewpoint, ejected Ejected) Port {
	alive := all
	if ejected != nil && port.Protocol == TCP {
		alive = filter(all, func(c candidate) bool { return !ejected(c.target()) })
	}
	// Where every endpoint of a set failed its probes, the probes are more
	// likely wrong than the API.
	cluster, local := clusterSet(alive, v), localSet(alive)
	if len(cluster) == 0 {
		alive, cluster = all, clusterSet(all, v)
	}
	serving := filter(alive, candidate.serving)
	if len(local) == 0 && len(alive) < len(all) {
		local = localSet(all)
		serving = filter(all, func(c candidate) bool { return slices.Contains(serving, c) || slices.Contains(local, c) })
	}
	p := Port{ServicePort: port, Serving: targets(serving), Local: targets(local)}
	p.Cluster = p.Serving
	if len(cluster) != len(serving) {
		p.Cluster = targets(cluster)
	}
	return p
}

func clusterSet(all []candidate, v Viewpoint) []candidate {
	ready := filter(all, candidate.ready)
	if len(ready) == 0 {
		return filter(all, candidate.draining)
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

func localSet(all []candidate) []candidate {
	local := filter(all, candidate.isLocal)
	if ready := filter(local, candidate.ready); len(ready) > 0 {
		return ready
	}
	return filter(local, candidate.draining)
}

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
