package rules

import (
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// The dispatch trees. A frontend has a rule in some of them.
type treeID uint8

const (
	natAddresses treeID = iota
	natNodePorts
	filterInternal
	filterExternal
	filterNodePorts
	filterFirewall
	filterHealthChecks
	filterGuards // by address alone
	filterAccepted
	filterAcceptedNodePorts
	treeCount
)

// frontendRules returns a frontend's rule for each tree, or "" for none.
func frontendRules(o Options, f plan.Frontend, c plan.Claim) (rules [treeCount]string) {
	rules = firewallRules(o, f, c)
	match, name := leafMatch(f), portName(c.Service.Name, c.Port.ServicePort)
	suffix := hash(portID(c.Service.Name, c.Port.ServicePort))
	natTree, filterTree, local := natAddresses, filterExternal, c.LocalPolicy()
	target, onNode := externalPrefix+suffix, ""
	switch c.Kind {
	case plan.HealthCheck:
		return rules
	case plan.ClusterIP:
		filterTree, target = filterInternal, ClusterPrefix+suffix
		if local {
			target = LocalPrefix + suffix
		}
	case plan.NodePort:
		natTree, filterTree, onNode = natNodePorts, filterNodePorts, "-m addrtype --dst-type LOCAL "
	}

	if len(c.Port.Cluster) == 0 {
		rules[filterTree] = match + onNode + o.comment(name, "has no endpoints") + reject(o, f.Protocol)
		if filterTree == filterExternal { // OUTPUT does not lead to that tree.
			rules[filterInternal] = rules[filterTree]
		}
		return rules
	}
	if local && len(c.Port.Local) == 0 && (c.Kind == plan.ClusterIP || !o.SendsAllToCluster(0)) {
		rules[filterTree] = match + onNode + o.comment(name, "has no local endpoints") + "-j DROP"
		if c.Kind == plan.ClusterIP {
			return rules
		}
	}
	if c.Restricted() {
		target = firewallPrefix + suffix
		rules[filterFirewall] = match + exceptAllowedSources(o, c.Resolved) + o.comment(name, "source not allowed") +
			"-j DROP"
	}
	rules[natTree] = match + o.comment(name, c.Kind.String()) + "-j " + target
	return rules
}

// exceptAllowedSources spares the allowed sources in a rollback to the ipvs mode. That
// takes the DNAT away a moment before it replaces the rules in filter, and serves
// packets untranslated. One rule holds only so many matches.
func exceptAllowedSources(o Options, r *model.Resolved) (matches string) {
	const most = 20
	// This runs for each frontend, so it must not build a long list only to find it too long.
	if !o.RollsBackToIPVS || len(r.SourceRanges) > most ||
		len(r.LoadBalancerIPs) > most && model.Covers(r.SourceRanges, o.NodeIP) {
		return ""
	}
	if allowed := o.AllowedSources(r); len(allowed) <= most {
		for _, source := range allowed {
			matches += "-m conntrack ! --ctorigsrc " + conntrackText(source) + " "
		}
	}
	return matches
}

// reject answers TCP with a reset, because the kernel rate-limits ICMP and most
// of a burst of connects would time out.
func reject(o Options, protocol model.Protocol) string {
	switch {
	case protocol == model.TCP:
		return "-j REJECT --reject-with tcp-reset"
	case o.Family == ipfamily.IPv6:
		return "-j REJECT --reject-with icmp6-port-unreachable"
	}
	return "-j REJECT --reject-with icmp-port-unreachable"
}
