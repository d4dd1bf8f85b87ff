package rules

import (
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// guards has the chains that refuse the other ports of guarded addresses. All
// addresses with the same ports share one.
type guards struct {
	chainOf map[netip.Addr]string
	users   map[string]int
}

// guard brings one address's guard up to date.
func (r *Ruleset) guard(addr netip.Addr) {
	g, rule := &r.guards, ""
	old, had := g.chainOf[addr]
	delete(g.chainOf, addr)
	if r.plan.Guarded(addr) {
		rules := r.guardRules(addr)
		name := filterPrefix + "0" + hash(strings.Join(rules, "\n"))[1:]
		r.put(filter(name), rules, nil)
		g.chainOf[addr], rule = name, "-d "+host(addr)+" -j "+name
		g.users[name]++
	}
	if had {
		g.users[old]--
	}
	if had && g.users[old] == 0 {
		delete(g.users, old)
		r.remove(filter(old))
	}
	f := plan.Frontend{Addr: addr}
	r.trees[filterGuards].set(keyOf(f), f, rule)
}

// guardRules spares the address's own ports where IPVS may serve them untranslated:
// during a drain, and for a moment in a rollback.
func (r *Ruleset) guardRules(addr netip.Addr) (rules []string) {
	if r.options.RollsBackToIPVS {
		for f := range r.plan.FrontendsAt(addr) {
			rules = append(rules, leafMatch(plan.Frontend{Port: f.Port, Protocol: f.Protocol})+"-j RETURN")
		}
	}
	return append(rules, "-p tcp "+reject(r.options, model.TCP), reject(r.options, model.UDP))
}

// unusedClusterIPs returns the last rules of filter KUBE-SERVICES.
func unusedClusterIPs(n *plan.Node) (rules []string) {
	for _, cidr := range n.ServiceCIDRs {
		rules = append(rules, "-d "+cidr.Masked().String()+" -j DROP")
	}
	return rules
}
