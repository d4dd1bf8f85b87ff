package rules

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// This file has a mode's part in the node's firewall. Only a rule in iptables can
// get a packet past a policy of iptables, so these rules are needed whichever data
// plane translates.

// firewallTrees are the trees of that part.
var firewallTrees = []treeID{filterHealthChecks, filterAccepted, filterAcceptedNodePorts}

// FirewallOwned is Owned for a Firewall.
func FirewallOwned() map[string][]string {
	return map[string][]string{Filter: {forward, NodePorts, accepted + "*"}, NAT: {markMasq}}
}

// FirewallJumps is Jumps for a Firewall.
func FirewallJumps(o Options) []iptrestore.Jump {
	return slices.DeleteFunc(Jumps(o), func(j iptrestore.Jump) bool {
		target := j.Rule[strings.LastIndex(j.Rule, " ")+1:]
		return !slices.Contains([]string{forward, NodePorts, accepted}, target)
	})
}

// AcceptJump ends the chain FORWARD under plan.ForwardServices.
var AcceptJump = iptrestore.Jump{
	From: filter("FORWARD"), Rule: "-m conntrack --ctstate DNAT -j " + accepted, Last: true,
}

func (o Options) masqueradeMark() string { return fmt.Sprintf("%#x", uint32(1)<<o.MasqueradeBit) }

// marked is the argument of a match for packets that are to be masqueraded.
func (o Options) marked() string {
	return "--mark " + o.masqueradeMark() + "/" + o.masqueradeMark() + " "
}

// firewallChains returns those that do not depend on any Service.
func firewallChains(o Options) map[iptrestore.Chain][]string {
	var forwarding []string
	if o.DropsInvalid && !o.Liberal {
		forwarding = append(forwarding, "-m conntrack --ctstate INVALID "+o.count(InvalidCounter)+"-j DROP")
	}
	switch o.Forward {
	case plan.ForwardMasqueraded:
		forwarding = append(forwarding, "-m mark "+o.marked()+"-j ACCEPT")
	case plan.ForwardServices: // What another program has marked, and is no Service's.
		forwarding = append(forwarding, "-m mark "+o.marked()+"-m conntrack ! --ctstate DNAT -j ACCEPT")
	case plan.ForwardNothing:
	}
	if o.UsesIPTables {
		forwarding = append(forwarding, "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")
	}
	if o.Forward == plan.ForwardMasqueraded && !o.Lacks.BPF { // FORWARD comes too early to see a hairpin's mark.
		forwarding = append(forwarding, HairpinMatch(o.Family)+"-j ACCEPT")
	}
	return map[iptrestore.Chain][]string{
		nat(markMasq):   {"-j MARK --set-xmark " + o.masqueradeMark() + "/" + o.masqueradeMark()},
		filter(forward): forwarding,
	}
}

// firewallRoots returns the chains at which the firewallTrees start.
func firewallRoots(o Options, trees *[treeCount]tree) map[iptrestore.Chain][]string {
	chains := map[iptrestore.Chain][]string{filter(NodePorts): trees[filterHealthChecks].root}
	if o.Forward == plan.ForwardServices {
		chains[filter(accepted)] = slices.Concat([]string{"-m mark " + o.marked() + "-j ACCEPT"},
			trees[filterAccepted].root, trees[filterAcceptedNodePorts].root)
	}
	return chains
}

// firewallRules returns a frontend's rule for each of the firewallTrees, or "" for none.
func firewallRules(o Options, f plan.Frontend, c plan.Claim) (rules [treeCount]string) {
	switch {
	case c.Kind == plan.HealthCheck && o.UsesIPTables:
		name := portName(c.Service.Name, c.Port.ServicePort)
		rules[filterHealthChecks] = leafMatch(f) + o.comment(name, "health check") + "-j ACCEPT"
	case c.Kind == plan.HealthCheck, o.Forward != plan.ForwardServices:
	case c.Kind == plan.NodePort:
		rules[filterAcceptedNodePorts] = originalMatch(f, len(keyOf(f))) + "-j ACCEPT"
	default:
		rules[filterAccepted] = originalMatch(f, len(keyOf(f))) + "-j ACCEPT"
	}
	return rules
}

// originalMatch is rangeMatch for where a packet was going before DNAT. To accept
// all that is translated would open other programs' port forwards too.
func originalMatch(f plan.Frontend, digits int) string {
	protocol, original := "", ""
	if length := min(digits*digitBits, f.Addr.BitLen()); length > 0 {
		original = "--ctorigdst " + conntrackText(netip.PrefixFrom(f.Addr, length).Masked()) + " "
	}
	digits -= f.Addr.BitLen() / digitBits
	if digits > 0 {
		protocol = "-p " + f.Protocol.String() + " "
	}
	if digits > portDigits {
		original += fmt.Sprintf("--ctorigdstport %d ", f.Port)
	} else if digits > 1 {
		free := uint16(1)<<((portDigits+1-digits)*digitBits) - 1
		original += fmt.Sprintf("--ctorigdstport %d:%d ", f.Port&^free, f.Port|free)
	}
	if original == "" {
		return protocol
	}
	return protocol + "-m conntrack " + original
}

// conntrackText spells a prefix as iptables-save does in a conntrack match.
func conntrackText(prefix netip.Prefix) string {
	if prefix.IsSingleIP() {
		return prefix.Addr().String()
	}
	return prefix.String()
}

// Firewall is the chains of a mode's part in the firewall, for a node on which
// another data plane has the rest. It belongs to one goroutine.
type Firewall struct{ set *Ruleset }

// NewFirewall returns the rules of a cluster without Services.
func NewFirewall(o Options) Firewall {
	set := newRuleset()
	set.options = o
	for chain, rules := range firewallChains(o) {
		set.put(chain, rules, nil)
	}
	return Firewall{set}
}

// Follow brings some frontends up to date, and returns the chains that have changed.
func (w Firewall) Follow(p *plan.Plan, frontends map[plan.Frontend]bool) []iptrestore.Chain {
	r := w.set
	for f := range frontends {
		var rules [treeCount]string
		if claim, served := p.Winner(f); served {
			rules = firewallRules(r.options, f, claim)
		}
		r.setLeaves(f, rules)
	}
	r.flushTrees()
	for chain, rules := range firewallRoots(r.options, &r.trees) {
		r.put(chain, rules, nil)
	}
	return r.takeChanged()
}

// Chain is as in View.
func (w Firewall) Chain(chain iptrestore.Chain) ([]string, bool) { return w.set.Chain(chain) }
