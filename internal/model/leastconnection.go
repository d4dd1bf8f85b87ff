package model

import (
	"math"
	"net/netip"
	"slices"
)

// Under least-connection the kernel draws by weight, and the weights follow the
// node's open connections. They are always a little old. Sending all to the emptiest
// endpoint would therefore overshoot, and then swing to the next. So the weights share
// out the connections that are expected until the next ones, to end with a level load.

// Load is an endpoint's connections through this node.
type Load struct {
	Open int
	// In about the time that weights last, Opened came and stayed, and Ended older ones went.
	Opened, Ended int
}

// loads has the open connections of a list's endpoints, and how many more to plan for.
type loads struct {
	open     []int
	expected float64
}

func loadsOf(protocol Protocol, set []netip.AddrPort, o Observed) loads {
	open, opened, ended := make([]int, len(set)), 0, 0
	for i, e := range set {
		load := o.Load(protocol, e)
		open[i], opened, ended = load.Open, opened+load.Opened, ended+load.Ended
	}
	// Connections that replace others count threefold. Where all are short, what is open
	// now is gone before a correction arrives, and a full one would be the next error.
	return loads{open, float64(max(len(set), opened+2*min(opened, ended)))}
}

// level returns the weights that fill the endpoints up to one level of open
// connections for each unit of capacity. Those above it get next to nothing.
func (l loads) level(capacities []int) []int {
	const meanWeight = 100
	if slices.Max(l.open) == 0 {
		return capacities
	}
	level := math.Inf(1)
	for {
		connections, capacity := l.expected, 0.0
		for i, open := range l.open {
			if float64(open) <= level*float64(capacities[i]) {
				connections, capacity = connections+float64(open), capacity+float64(capacities[i])
			}
		}
		if connections/capacity >= level {
			break
		}
		level = connections / capacity
	}
	weights, scale := make([]int, len(l.open)), meanWeight*float64(len(l.open))/l.expected
	for i, open := range l.open {
		weights[i] = max(1, int(math.Round(scale*(level*float64(capacities[i])-float64(open)))))
	}
	return weights
}

// Imbalance says how much a Service under least-connection needs new weights, roughly in
// connections. It is 0 if they are not worth a write. busy says that the answer allows for
// recent connections, and may so change with time alone.
func (r *Resolved) Imbalance(o Observed) (worst float64, busy bool) {
	consider := func(p *Port, set []netip.AddrPort, current Weights) {
		if len(set) < 2 {
			return
		}
		l := loadsOf(p.Protocol, set, o)
		worst = max(worst, l.imbalance(set, current, r.capacities(p, set, o)))
		busy = busy || l.expected > float64(len(set))
	}
	for i := range r.Ports {
		p := &r.Ports[i]
		consider(p, p.Cluster, p.ClusterWeights)
		if r.hasLocalPolicy() {
			consider(p, p.Local, p.LocalWeights)
		}
	}
	return worst, busy
}

func (l loads) imbalance(set []netip.AddrPort, current Weights, capacities []int) float64 {
	// A write must redirect a twentieth of the new connections. That must also come to about one
	// that stays, or lead them to endpoints with clearly fewer: short ones hardly show in the counts.
	const leastPart, leastConnections, leastExcess = 0.05, 0.95, 2
	ideal, idealSum, currentSum := l.level(capacities), 0, current.Sum(set)
	meanCapacity := 0.0
	for i, weight := range ideal {
		idealSum, meanCapacity = idealSum+weight, meanCapacity+float64(capacities[i])/float64(len(set))
	}
	var part, excess float64
	for i, e := range set {
		surplus := float64(current.Of(e))/float64(currentSum) - float64(ideal[i])/float64(idealSum)
		fullness := float64(l.open[i]) * meanCapacity / float64(capacities[i])
		part, excess = part+max(0, surplus), excess+surplus*fullness
	}
	idle := slices.Max(l.open) == 0 // It goes back to its plain weights.
	matters := part*l.expected >= leastConnections || excess >= leastExcess
	if idle && part > 1e-9 || part >= leastPart && matters {
		return part*l.expected + max(0, excess)
	}
	return 0
}
