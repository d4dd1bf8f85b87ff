package model

import (
	"net/netip"
	"slices"
	"strings"
)

// Description is what the slices say of one endpoint of a Service port.
type Description struct {
	Target      netip.AddrPort
	Ready       bool
	Usable      bool // ready, or still serving while it terminates
	Terminating bool
	Local       bool
	Weightless  bool // its slice has the weight 0
	ForThisNode bool // its hints name this node
	Stale       bool // it is only in slices of an earlier Service that are set aside
}

// Describe returns every endpoint that the slices list for a port, used or not.
func (e Entry) Describe(port ServicePort, v Viewpoint) []Description {
	if e.Service == nil {
		return nil
	}
	var all []Description
	only := Service{Ports: []ServicePort{port}}
	current := candidates(only.listings(e.usedSlices(v.Family))[0], v)
	listed := targets(current)
	everywhere := candidates(only.listings(e.slicesOf(v.Family))[0], v)
	stale := filter(everywhere, func(c candidate) bool { return !Contains(listed, c.target()) })
	for i, c := range slices.Concat(current, stale) {
		all = append(all, Description{
			Target: c.target(), Ready: c.Ready, Usable: c.usable(), Terminating: c.Terminating, Local: c.local,
			ForThisNode: slices.Contains(c.Hints.nodes(), v.NodeName), Stale: i >= len(current),
			Weightless: !c.weighs(),
		})
	}
	return all
}

// SlicesWithout returns the Service's slices that have endpoints, but no port of
// this one's name and protocol. They are sorted by name.
func (e Entry) SlicesWithout(port ServicePort, v Viewpoint) []*Slice {
	if e.Service == nil {
		return nil
	}
	without := slices.DeleteFunc(slices.Clone(e.usedSlices(v.Family)), func(s *Slice) bool {
		return len(s.Endpoints) == 0 || slices.ContainsFunc(s.Ports, port.matches)
	})
	slices.SortFunc(without, func(a, b *Slice) int { return strings.Compare(a.Name, b.Name) })
	return without
}

// DependsOnNode reports whether a traffic policy or a hint can make nodes choose
// different endpoints.
func (e Entry) DependsOnNode() bool {
	hasHints := func(s *Slice) bool {
		return slices.ContainsFunc(s.Endpoints, func(ep Endpoint) bool { return ep.Hints != nil })
	}
	return e.Service != nil &&
		(e.Service.InternalLocal || e.Service.ExternalLocal || slices.ContainsFunc(e.Slices, hasHints))
}
