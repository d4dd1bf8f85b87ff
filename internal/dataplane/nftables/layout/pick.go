package layout

import (
	"net/netip"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// A frontend has up to two lists of endpoints. Each is named by its first slot.
const (
	mainList  uint32 = 0
	localList uint32 = 1 << 24
)

// picker is the chain that chooses among one list of a frontend's endpoints.
type picker struct {
	*route
	schedule
	chain ruleset.Chain
	// prelude returns the rules that come first. It may be nil.
	prelude func() []ruleset.Rule
	// With affinity only:
	pin  *pin
	bind ruleset.Chain
}

// pick adds a picker to the route, and returns the verdict that leads to it.
// Pickers of one role must have the same prelude.
func (r *route) pick(role string, list uint32, endpoints []netip.AddrPort, prelude func() []ruleset.Rule) string {
	if len(endpoints) == 0 {
		return ruleset.Dropped
	}
	p := &picker{route: r, schedule: schedule{r.claim.Scheduler, list, endpoints}, prelude: prelude}
	if p.scheduler == model.SourceHash && r.layout.NoHash {
		p.scheduler = model.Random
	}
	p.chain.Rules = p.rules
	sets := []*Set{r.shard.endpoints}
	switch {
	case r.claim.Service.AffinitySeconds > 0:
		p.pin = r.layout.pinOf(r.claim)
		p.chain.Name, p.bind = r.ownName(role), ruleset.Chain{Name: r.ownName(role + "-bind"), Rules: p.bindRules}
		r.Chains, sets = append(r.Chains, p.bind), []*Set{r.shard.addresses, r.shard.members, p.pin.clients}
	case p.scheduler == model.RoundRobin:
		p.chain.Name = r.ownName(role) // The count is in the rule.
	default:
		p.chain.Name = ownPrefix + role + "/" + p.scheduler.String() + "-" + strconv.Itoa(int(p.class())) + "/" + r.shard.endpoints.Name
	}
	if len(r.pickers) == 0 {
		r.Sets = append(r.Sets, sets...)
	}
	r.Chains, r.pickers = append(r.Chains, p.chain), append(r.pickers, p)
	return p.chain.Name
}

// opening returns the rules ahead of the draws.
func (p *picker) opening() (rules []ruleset.Rule) {
	if p.prelude != nil {
		rules = p.prelude()
	}
	if p.pin != nil {
		rules = append(rules, p.recallRules()...)
	}
	return rules
}

func (p *picker) rules() []ruleset.Rule {
	ip, rules := p.layout.ip, p.opening()
	for _, d := range p.draws() {
		if slot := p.value(d, ip.Source); p.pin == nil {
			rules = append(rules, ip.DNAT(p.sets.key.With(slot), &p.shard.endpoints.Set))
		} else {
			rules = append(rules, ruleset.Join(ip.Readdress(p.sets.originalKey.With(slot), &p.shard.addresses.Set), ruleset.Jump(p.bind.Name)))
		}
	}
	if p.pin != nil {
		rules = append(rules, ip.RestoreAddress())
	}
	return rules
}

func (p *picker) elements(set *Set, yield func(ruleset.Element)) {
	buffer := append(make(ruleset.Bytes, 0, 64), p.key...)
	// One string holds both halves, which halves the allocations of a full load.
	emit := func(key, both ruleset.Bytes) {
		text := string(both)
		yield(ruleset.Element{Key: text[:len(key)], Value: text[len(key):]})
	}
	switch set {
	case p.shard.endpoints:
		for slot, e := range p.slots() {
			key := buffer.Number(slot)
			emit(key, key.Addr(e.Addr()).Port(e.Port()))
		}
	case p.shard.addresses:
		for slot, e := range p.slots() {
			key := buffer.Number(slot)
			emit(key, key.Addr(e.Addr()))
		}
	case p.shard.members:
		for _, e := range slices.CompactFunc(slices.Clone(p.endpoints), sameAddress) {
			key := buffer.Number(p.list).Addr(e.Addr())
			emit(key, key.Addr(e.Addr()).Port(e.Port()))
		}
	}
}

func sameAddress(a, b netip.AddrPort) bool { return a.Addr() == b.Addr() }
