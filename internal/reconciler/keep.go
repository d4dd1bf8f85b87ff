package reconciler

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/sluice/sluice/internal/model"
)

// HeldBack returns good, less the endpoints, frontends and sources that wanted has
// given up. It returns nil unless both are versions of one Service.
func HeldBack(good, wanted *model.Resolved) *model.Resolved {
	if good == nil || good.Service.UID != wanted.Service.UID {
		return nil
	}
	kept := good.Restrict(func(port model.ServicePort, e netip.AddrPort) bool {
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
	dropFrontends(kept, wanted)
	return kept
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
// up, since another Service may get them.
func dropFrontends(r, wanted *model.Resolved) {
	keep := func(have, want []netip.Addr) []netip.Addr { return model.Without(have, model.Without(have, want)) }
	r.ExternalIPs = keep(r.ExternalIPs, wanted.ExternalIPs)
	r.LoadBalancerIPs = keep(r.LoadBalancerIPs, wanted.LoadBalancerIPs)
	nodePorts := sets.New[uint16]()
	for _, w := range wanted.Ports {
		nodePorts.Insert(w.NodePort)
	}
	for i := range r.Ports {
		p := &r.Ports[i]
		if !nodePorts.Has(p.NodePort) {
			p.NodePort = 0
		}
	}
	if port := r.Service.HealthCheckPort; port != 0 && port != wanted.Service.HealthCheckPort {
		service := *r.Service
		r.Service, service.HealthCheckPort = &service, 0
	}
}
