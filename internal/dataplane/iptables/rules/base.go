package rules

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

const (
	loopback = "127.0.0.0/8"
	onlyNew  = "-m conntrack --ctstate NEW "
)

// Jumps returns the rules in the built-in chains. Their text and order are
// exactly kube-proxy's, which would otherwise add a second set after a rollback.
func Jumps(o Options) []iptrestore.Jump {
	var jumps []iptrestore.Jump
	add := func(table, match, target string, from ...string) {
		for _, chain := range from {
			jumps = append(jumps,
				iptrestore.Jump{From: iptrestore.Chain{Table: table, Name: chain}, Rule: match + "-j " + target})
		}
	}
	say := func(what string) string { return o.comment("kubernetes", what) }
	direct := !o.RollsBackToIPVS
	if direct {
		add(Filter, onlyNew+say("externally-visible service portals"), externalServices, "INPUT", "FORWARD")
	}
	add(Filter, say("health check service ports"), NodePorts, "INPUT")
	if direct {
		add(Filter, onlyNew+say("service portals"), Services, "FORWARD", "OUTPUT")
	}
	add(Filter, say("forwarding rules"), forward, "FORWARD")
	add(Filter, onlyNew+say("load balancer firewall"), proxyFirewall, "INPUT", "OUTPUT", "FORWARD")
	add(NAT, say("service portals"), Services, "OUTPUT", "PREROUTING")
	add(NAT, say("postrouting rules"), Postrouting, "POSTROUTING")
	add(Filter, "", kubeletFirewall, "INPUT", "OUTPUT")
	if o.Forward == plan.ForwardServices {
		jumps = append(jumps, AcceptJump)
	}
	return jumps
}

// refusalDispatch returns the last rules of filter KUBE-PROXY-FIREWALL. After a
// rollback, kube-proxy's ipvs mode refills that chain, but knows nothing of the
// two that refuse connections. With jumps of their own, these would go on refusing
// a Service that has since got endpoints.
//
// Some time before it refills the chain, kube-proxy sends all packets there. A
// guard would then reset the node's own connections, whose replies go to a
// Service's address if that was their source.
func refusalDispatch(o Options) []string {
	if !o.RollsBackToIPVS {
		return nil
	}
	// Health-check ports answer on guarded addresses too, so they come before the guards.
	return []string{
		onlyNew + "-j " + externalServices,
		onlyNew + "-m addrtype --dst-type LOCAL -j " + NodePorts,
		onlyNew + "-j " + Services,
	}
}

// IsUpstreams reports whether a rule of nat KUBE-SERVICES is one that only
// kube-proxy writes, in its iptables or its ipvs mode.
func IsUpstreams(rule string) bool {
	return strings.Contains(rule, "kubernetes service nodeports") || strings.Contains(rule, ` cluster IP"`) ||
		IsIPVSModes(rule)
}

// IsIPVSModes is IsUpstreams for the ipvs mode alone.
func IsIPVSModes(rule string) bool { return strings.Contains(rule, "--match-set KUBE-") }

// baseChains returns the chains that do not depend on any Service.
func baseChains(o Options) map[iptrestore.Chain][]string {
	masquerading := slices.Concat(markHairpin(o), []string{"-m mark ! " + o.marked() + "-j RETURN"})
	if o.Accounting && o.LocalhostNodePorts {
		masquerading = append(masquerading, "-s "+loopback+" "+o.count(LocalhostCounter)+"-m conntrack --ctstate DNAT")
	}
	masquerade := "-j MASQUERADE --random-fully"
	if o.Lacks.RandomFully {
		masquerade = "-j MASQUERADE"
	}
	// The mark goes, or an encapsulated packet would be masqueraded again.
	masquerading = append(masquerading, "-j MARK --set-xmark "+o.masqueradeMark()+"/0x0", masquerade)

	chains := firewallChains(o)
	chains[nat(Postrouting)], chains[nat(canary)], chains[filter(canary)] = masquerading, nil, nil
	if !o.Lacks.Mangle {
		chains[iptrestore.Chain{Table: Mangle, Name: canary}] = nil
	}
	if o.LocalhostNodePorts {
		// route_localnet would let neighbours reach this node's loopback
		// services (CVE-2020-8558). The text is the kubelet's, which shares the chain.
		chains[filter(kubeletFirewall)] = []string{
			"! -s " + loopback + " -d " + loopback + " " + o.comment("block", "incoming localnet connections") +
				"-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP",
		}
	}
	return chains
}

// nodePortDispatch returns the rules that lead to a chain from the addresses that serve NodePorts.
func nodePortDispatch(o Options, addresses plan.NodePortAddresses, chain string) []string {
	if addresses.All {
		except := ""
		switch {
		case o.Family == ipfamily.IPv6:
			except = "! -d ::1/128 " // The kernel cannot route a packet from ::1 to a pod.
		case !o.LocalhostNodePorts:
			except = "! -d " + loopback + " "
		}
		return []string{except + "-m addrtype --dst-type LOCAL -j " + chain}
	}
	var rules []string
	for _, addr := range addresses.Only {
		rules = append(rules, "-d "+host(addr)+" -j "+chain)
	}
	return rules
}
