package model

import (
	"net/netip"
	"slices"
)

// Description is what the slices say of one endpoint of a Service port.
type Description struct {
	Target      netip.AddrPort
	Ready       bool
	Usable      bool // ready, or still serving while it terminates
	Terminating bool
	Local       bool
	ForThisNode bool // its hints name this node
	Stale       bool // it is only in slices that an earlier Service left
}

// Describe returns every endpoint that the slices list for a port, used or not.
func (e Entry) Describe(port ServicePort, v Viewpoint) []Description {
	if e.Service == nil {
		return nil
	}
	var all []Description
	current := e.candidates(port, v, true)
	listed := targets(current)
	stale := filter(e.candidates(port, v, false), func(c candidate) bool { return !Contains(listed, c.target()) })
	for i, c := range slices.Concat(current, stale) {
		all = append(all, Description{
			Target: c.target(), Ready: c.Ready, Usable: c.usable(), Terminating: c.Terminating, Local: c.local,
			ForThisNode: slices.Contains(c.Hints.nodes(), v.NodeName), Stale: i >= len(current),
		})
	}
	return all
}
