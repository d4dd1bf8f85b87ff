package iptables

import (
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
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
	kept, narrower := quarantine.Keep(good.Current, wanted)
	if narrower {
		return rules.Even(kept), true
	}
	v, result := options.Withdraw(good, kept)
	if result == rules.MustRewrite {
		return rules.Even(kept), true
	}
	return v.WithServing(kept), false
}
