package model

import (
	"maps"
	"math"
	"net/netip"
	"slices"
)

// Weights gives each endpoint of a list its part of the new connections. Nil is an even spread.
type Weights map[netip.AddrPort]int

// Of returns an endpoint's weight, which is at least 1.
func (w Weights) Of(e netip.AddrPort) int { return max(1, w[e]) }

// Sum adds up the weights of some endpoints.
func (w Weights) Sum(set []netip.AddrPort) (sum int) {
	if w == nil {
		return len(set)
	}
	for _, e := range set {
		sum += w.Of(e)
	}
	return sum
}

// FullWarmth is the warmth of an endpoint whose slow start is over. A new one has 1.
const FullWarmth = 10

// Observed is what a node knows of a Service's endpoints besides the objects. Either field may be nil.
type Observed struct {
	Warmth func(netip.Addr) int
	Load   func(Protocol, netip.AddrPort) Load
}

// givenWeights returns the slices' weights, or nil if all have the default.
func givenWeights(all []candidate) Weights {
	if !slices.ContainsFunc(all, func(c candidate) bool { return c.Weight != defaultWeight }) {
		return nil
	}
	weights := make(Weights, len(all))
	for _, c := range all {
		weights[c.target()] = int(c.Weight)
	}
	return weights
}

func (c candidate) weighs() bool { return c.Weight > 0 }

// wanted leaves out the endpoints of weight 0, unless all have that.
func wanted(set []candidate) []candidate {
	if !slices.ContainsFunc(set, candidate.weighs) {
		return set
	}
	return filter(set, candidate.weighs)
}

// survivorsByWeight is survivors, where some endpoints may have the weight 0. Those take over none
// of the load until all others are out, and so must not raise the number that may go.
func survivorsByWeight(port ServicePort, all []candidate, ejected Ejected) []candidate {
	alive := survivors(port, all, ejected)
	if len(alive) == len(all) || !slices.ContainsFunc(inUse(alive), candidate.weighs) {
		return alive
	}
	weighing := filter(all, candidate.weighs)
	if len(weighing) == len(all) {
		return alive
	}
	weightless := filter(alive, func(c candidate) bool { return !c.weighs() })
	alive = slices.Concat(survivors(port, weighing, ejected), weightless)
	slices.SortFunc(alive, func(a, b candidate) int { return a.target().Compare(b.target()) })
	return alive
}

// Observes reports whether r's weights depend on what is Observed.
func (r *Resolved) Observes() bool { return r.Service.SlowStart > 0 || r.Scheduler == LeastConnection }

// Weigh sets the weights of r's lists. Nobody else may have r yet.
func (r *Resolved) Weigh(o Observed) {
	for i := range r.Ports {
		p := &r.Ports[i]
		if p.Given == nil && !r.Observes() {
			continue
		}
		p.ClusterWeights = r.weigh(p, p.Cluster, o)
		if r.hasLocalPolicy() {
			p.LocalWeights = r.weigh(p, p.Local, o)
		}
	}
}

func (r *Resolved) hasLocalPolicy() bool { return r.Service.InternalLocal || r.Service.ExternalLocal }

func (r *Resolved) weigh(p *Port, set []netip.AddrPort, o Observed) Weights {
	if len(set) < 2 {
		return nil
	}
	list := r.capacities(p, set, o)
	if r.Scheduler == LeastConnection && o.Load != nil {
		list = loadsOf(p.Protocol, set, o).level(list)
	}
	if slices.Min(list) == slices.Max(list) && (r.Scheduler != SourceHash || list[0] == 1) {
		return nil
	}
	weights := make(Weights, len(set))
	for i, e := range set {
		weights[e] = list[i]
	}
	return weights
}

// capacities returns each endpoint's given weight times its warmth. Small numbers
// make small tables, so it cancels the given weights' common factor. But under a
// source hash a weight must not change because others come and go: clients would move.
func (r *Resolved) capacities(p *Port, set []netip.AddrPort, o Observed) []int {
	list, common := make([]int, len(set)), 0
	for i, e := range set {
		list[i] = p.Given.Of(e)
		common = gcd(common, list[i])
	}
	if r.Scheduler == SourceHash {
		common = 1
	}
	warmth := o.WarmthOf(set)
	for i := range list {
		list[i] /= common
		if warmth != nil {
			list[i] *= warmth[i]
		} else if r.Scheduler == SourceHash && r.Service.SlowStart > 0 {
			list[i] *= FullWarmth
		}
	}
	return list
}

// WarmthOf returns that of each endpoint, or nil if it makes no difference: none is new, or all are.
func (o Observed) WarmthOf(set []netip.AddrPort) []int {
	if o.Warmth == nil || len(set) == 0 {
		return nil
	}
	warmth := make([]int, len(set))
	for i, e := range set {
		warmth[i] = o.Warmth(e.Addr())
	}
	if slices.Min(warmth) == FullWarmth || slices.Max(warmth) < FullWarmth {
		return nil
	}
	return warmth
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// Turn counts how often the kernel's count for a round-robin port has started again,
// as it does when its rule is written. Each time it starts at another endpoint.
type Turn uint32

// Start returns the first of n places. Steps of the golden ratio spread any number of starts evenly.
func (t Turn) Start(n int) int {
	const golden = 0x9e3779b9 // of 1<<32
	return int(uint64(uint32(t)*golden) * uint64(n) / (math.MaxUint32 + 1))
}

// TurnAfter sets the Turns of r, which follows old. That may be nil. Nobody else may have r yet.
// keepsCount, if not nil, says which changes of a port leave the kernel's count running.
func (r *Resolved) TurnAfter(old *Resolved, keepsCount func(before, after *Port) bool) {
	for i := range r.Ports {
		p := &r.Ports[i]
		before := old.Port(p.ServicePort)
		if before == nil {
			continue
		}
		p.Turn = before.Turn
		if keepsCount != nil && keepsCount(before, p) {
			continue // To move the start as well could cancel out the count's own steps.
		}
		if !slices.Equal(p.Cluster, before.Cluster) || !slices.Equal(p.Local, before.Local) ||
			!maps.Equal(p.ClusterWeights, before.ClusterWeights) || !maps.Equal(p.LocalWeights, before.LocalWeights) {
			p.Turn++
		}
	}
}

// WithoutWeights returns a copy of r, which may be nil, that spreads evenly.
func (r *Resolved) WithoutWeights() *Resolved {
	if r == nil {
		return nil
	}
	out := *r
	out.Ports = slices.Clone(r.Ports)
	for i := range out.Ports {
		out.Ports[i].ClusterWeights, out.Ports[i].LocalWeights = nil, nil
	}
	return &out
}
