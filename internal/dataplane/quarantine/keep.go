package quarantine

import (
	"net/netip"
	"slices"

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
	kept.SourceRanges = tightened(kept.SourceRanges, wanted.SourceRanges)
	return kept, dropFrontends(kept, wanted) || !slices.Equal(kept.SourceRanges, good.SourceRanges)
}

// tightened returns the source ranges that let in only whom both lists let in,
// where an empty list lets in all. If that is nobody, it returns wanted.
func tightened(good, wanted []netip.Prefix) []netip.Prefix {
	if len(wanted) == 0 || slices.Equal(good, wanted) {
		return good
	}
	var both []netip.Prefix
	for _, g := range good {
		for _, w := range wanted {
			narrower := g
			if w.Bits() > g.Bits() {
				narrower = w
			}
			if g.Overlaps(w) && !slices.Contains(both, narrower) {
				both = append(both, narrower)
			}
		}
	}
	if len(both) == 0 {
		return wanted
	}
	return both
}

// dropFrontends takes from r the addresses and node ports that wanted has given
// up, since another Service may get them. It reports whether there were any.
func dropFrontends(r, wanted *model.Resolved) (dropped bool) {
	keep := func(have, want []netip.Addr) []netip.Addr {
		left := slices.DeleteFunc(slices.Clone(have), func(a netip.Addr) bool { return !slices.Contains(want, a) })
		dropped = dropped || len(left) < len(have)
		return left
	}
	r.ExternalIPs, r.LoadBalancerIPs = keep(r.ExternalIPs, wanted.ExternalIPs), keep(r.LoadBalancerIPs, wanted.LoadBalancerIPs)
	for i := range r.Ports {
		p := &r.Ports[i]
		if p.NodePort != 0 && !slices.ContainsFunc(wanted.Ports, func(w model.Port) bool { return w.NodePort == p.NodePort }) {
			p.NodePort, dropped = 0, true
		}
	}
	if port := r.Service.HealthCheckPort; port != 0 && port != wanted.Service.HealthCheckPort {
		service := *r.Service
		r.Service, service.HealthCheckPort, dropped = &service, 0, true
	}
	return dropped
}
