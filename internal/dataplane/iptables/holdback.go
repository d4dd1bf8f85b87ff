package iptables

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
)

func sameService(a, b *model.Resolved) bool {
	return a != nil && b != nil && a.Service.UID == b.Service.UID
}

// holdBack gives a suspect or quarantined Service the rules of good, less what wanted lacks.
func (p *plane) holdBack(name model.Name, good rules.Version, wanted *model.Resolved, untested bool) {
	if !sameService(good.Current, wanted) {
		p.stage(name, rules.Version{}, false)
		return
	}
	v, rewritten := heldBack(p.options, good, wanted)
	p.stage(name, v, untested || rewritten)
}

// revert is holdBack for a Service whose staged rules were rejected. The next
// write does without them, and need not wait for the backoff.
func (p *plane) revert(name model.Name, good rules.Version, rejected *model.Resolved, untested bool) {
	if s, staged := p.staged.services[name]; staged {
		s.rewritten = false
		p.staged.services[name] = s
	}
	delete(p.search.passed, name)
	p.holdBack(name, good, rejected, untested)
	p.staged.open, p.staged.rejected, p.pace.retryNow = true, nil, true
}

// heldBack prefers deleting rules, which the kernel cannot reject, and reports
// whether that was not enough.
func heldBack(options rules.Options, good rules.Version, wanted *model.Resolved) (v rules.Version, rewritten bool) {
	kept := good.Current.Restrict(func(port model.ServicePort, e netip.AddrPort) bool {
		p := wanted.Port(port)
		return p != nil && (model.Contains(p.Cluster, e) || model.Contains(p.Local, e))
	})
	kept.LocalReady = min(kept.LocalReady, wanted.LocalReady)
	for i := range kept.Ports {
		p := &kept.Ports[i]
		if w := wanted.Port(p.ServicePort); w != nil { // A draining endpoint keeps its flows without a rule.
			p.Serving = model.Intersect(good.Current.Ports[i].Serving, w.Serving)
		}
	}
	kept.SourceRanges = tightened(kept.SourceRanges, wanted.SourceRanges)
	if dropFrontends(kept, wanted) || !slices.Equal(kept.SourceRanges, good.Current.SourceRanges) {
		return rules.Even(kept), true
	}
	v, result := options.Withdraw(good, kept)
	if result == rules.MustRewrite {
		return rules.Even(kept), true
	}
	return v.WithServing(kept), false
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
