package rules

import (
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// guard brings up to date the chain that refuses an address's other ports. All
// addresses with the same ports share one.
func (r *Ruleset) guard(addr netip.Addr) {
	rule, old := "", r.guards[addr]
	delete(r.guards, addr)
	if r.plan.Guarded(addr) {
		rules := r.guardRules(addr)
		name := filterPrefix + "0" + hash(strings.Join(rules, "\n"))[1:]
		r.share(filter(name), rules)
		r.guards[addr], rule = name, "-d "+host(addr)+" -j "+name
	}
	if old != "" {
		r.release(filter(old))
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
