package rules

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// Version is the state of one Service's rules. The zero Version has no rules.
type Version struct {
	// Current has the endpoints that the rules lead to.
	Current *model.Resolved
	// base is what the probabilities were worked out for. It has more endpoints
	// than Current after a withdrawal.
	base *model.Resolved
}

// Even returns the Version that spreads evenly over r's endpoints. r may be nil.
func Even(r *model.Resolved) Version { return Version{Current: r, base: r} }

// Narrowed returns v less the rules of the endpoints that left lacks. left must come from Withdraw.
func (v Version) Narrowed(left *model.Resolved) Version { return Version{Current: left, base: v.base} }

// Withdrawal is what deleting rules can do about a change.
type Withdrawal uint8

// The results of Withdraw.
const (
	NoneLeave   Withdrawal = iota // no endpoint leaves, or the Service itself changed
	Withdrawn                     // deleting rules takes out all that leave
	MustRewrite                   // endpoints leave, but only a rewrite can take them out
)

// Withdraw returns v less the endpoints that next lacks, if deleting their rules
// is enough: that is many times quicker than a rewrite on nft. A deleted rule's
// share goes to the rules after it, so it is not enough if a packet could fall
// off the end, or if an endpoint would get over twice its fair share.
func (o Options) Withdraw(v Version, next *model.Resolved) (Version, Withdrawal) {
	if v.Current == nil || next == nil || next.Service != v.Current.Service {
		return v, NoneLeave
	}
	kept := *v.Current
	kept.Ports = slices.Clone(kept.Ports)
	kept.LocalReady = min(kept.LocalReady, next.LocalReady)
	result := NoneLeave
	narrow := func(set *[]netip.AddrPort, base, next []netip.AddrPort, weights model.Weights) {
		staying := model.Intersect(*set, next)
		if len(staying) == len(*set) {
			return
		}
		*set, result = staying, max(result, Withdrawn)
		twiceFair := 2/float64(max(weights.Sum(next), 1)) + 1e-9
		if o.Lacks.Statistic || o.largestShare(v.base.Scheduler, base, staying, weights) > twiceFair {
			result = MustRewrite
		}
	}
	for i := range kept.Ports {
		p, base, n := &kept.Ports[i], &v.base.Ports[i], &next.Ports[i]
		if plan.UsesCluster(v.base, base) {
			narrow(&p.Cluster, base.Cluster, n.Cluster, base.ClusterWeights)
		}
		if plan.UsesLocal(v.base, base) {
			narrow(&p.Local, base.Local, n.Local, base.LocalWeights)
		}
		p.Serving = model.Intersect(p.Serving, n.Serving)
	}
	weighsLess := kept.Service.HealthCheckPort != 0 && kept.LocalReady < v.Current.LocalReady
	if result == MustRewrite || result == NoneLeave && !weighsLess {
		return v, result
	}
	return Version{Current: &kept, base: v.base}, result
}

// largestShare follows a packet through the rules that picker.render leaves, and returns the
// largest share for a unit of weight. That is more than any can be if the packet may pass them all.
func (o Options) largestShare(
	scheduler model.Scheduler, base, staying []netip.AddrPort, weights model.Weights,
) float64 {
	const fallsThrough = 3
	shares, largest := make(map[netip.AddrPort]float64, len(staying)), 0.0
	groups, drawsOf := [][]netip.AddrPort{base}, o.hashDraws
	if !o.hashes(scheduler) {
		groups, drawsOf = buckets(base), o.spreadDraws
	}
	for _, group := range groups {
		left := float64(weights.Sum(group)) / float64(weights.Sum(base))
		for _, d := range drawsOf(group, weights) {
			if model.Contains(staying, d.endpoint) {
				shares[d.endpoint] += left * d.part / float64(weights.Of(d.endpoint))
				largest, left = max(largest, shares[d.endpoint]), left*(1-d.part)
			}
		}
		if left > 0 {
			return fallsThrough
		}
	}
	return largest
}

// spreadDraws describes the rules of picker.spread.
func (o Options) spreadDraws(set []netip.AddrPort, weights model.Weights) (draws []draw) {
	left := weights.Sum(set)
	for _, e := range set {
		draws = append(draws, draw{endpoint: e, part: float64(weights.Of(e)) / float64(left)})
		left -= weights.Of(e)
	}
	if o.CatchAll && len(set) > 1 {
		draws = append(draws, draw{endpoint: set[0], part: 1})
	}
	return draws
}
