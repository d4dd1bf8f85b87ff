package quarantine

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/sluice/sluice/internal/model"
)

// Keep returns good, less the endpoints, frontends and sources that wanted has
// given up. reshaped says that those were more than endpoints.
func Keep(good, wanted *model.Resolved) (kept *model.Resolved, reshaped bool) {
	kept = good.Restrict(func(port model.ServicePort, e netip.AddrPort) bool {
		p := wanted.Port(port)
		return p != nil && (model.Contains(p.Cluster, e) || model.Contains(p.Local, e))
	})
	kept.LocalReady = min(kept.LocalReady, wanted.LocalReady)
	for i := range kept.Ports {
		p := &kept.Ports[i]
		if w := wanted.Port(p.ServicePort); w != nil { // A draining endpoint keeps its flows without a rule.
			p.Serving = model.Intersect(good.Ports[i].Serving, w.Serving)
		}
	}
	if wanted.RestrictsSources && !good.Closed() {
		kept.RestrictsSources, kept.SourceRanges = true, tightened(good.SourceRanges, wanted.SourceRanges)
	}
	tighter := kept.RestrictsSources != good.RestrictsSources || !slices.Equal(kept.SourceRanges, good.SourceRanges)
	return kept, dropFrontends(kept, wanted) || tighter
}

// tightened returns the source ranges that let in only whom both lists let in.
// If that is nobody, or good has no ranges, it returns wanted.
func tightened(good, wanted []netip.Prefix) []netip.Prefix {
	inGood, inWanted := sets.New(good...), sets.New(wanted...)
	var both []netip.Prefix
	for _, g := range good {
		if within(g, inWanted) {
			both = append(both, g)
		}
	}
	for _, w := range wanted {
		if !inGood.Has(w) && within(w, inGood) {
			both = append(both, w)
		}
	}
	if len(both) == 0 {
		return wanted
	}
	return both
}

// within reports whether one of the ranges holds all of p.
func within(p netip.Prefix, ranges sets.Set[netip.Prefix]) bool {
	for bits := p.Bits(); bits >= 0; bits-- {
		if ranges.Has(netip.PrefixFrom(p.Addr(), bits).Masked()) {
			return true
		}
	}
	return false
}

// dropFrontends takes from r the addresses and node ports that wanted has given
// up, since another Service may get them. It reports whether there were any.
func dropFrontends(r, wanted *model.Resolved) (dropped bool) {
	keep := func(have, want []netip.Addr) []netip.Addr {
		left := model.Without(have, model.Without(have, want))
		dropped = dropped || len(left) < len(have)
		return left
	}
	r.ExternalIPs, r.LoadBalancerIPs = keep(r.ExternalIPs, wanted.ExternalIPs), keep(r.LoadBalancerIPs, wanted.LoadBalancerIPs)
	nodePorts := sets.New[uint16]()
	for _, w := range wanted.Ports {
		nodePorts.Insert(w.NodePort)
	}
	for i := range r.Ports {
		p := &r.Ports[i]
		if p.NodePort != 0 && !nodePorts.Has(p.NodePort) {
			p.NodePort, dropped = 0, true
		}
	}
	if port := r.Service.HealthCheckPort; port != 0 && port != wanted.Service.HealthCheckPort {
		service := *r.Service
		r.Service, service.HealthCheckPort, dropped = &service, 0, true
	}
	return dropped
}
