package layout

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// The chains that every table has, besides the base chains.
const (
	services        = "services"
	masquerading    = "masquerading"
	rejectChain     = "reject-chain"
	serviceCheck    = "service-endpoints-check"
	nodePortCheck   = "nodeport-endpoints-check"
	clusterIPsCheck = "cluster-ips-check"
	hairpin         = ownPrefix + "hairpin"
)

// The priorities of the nat chains, just ahead of those of iptables: of two chains
// at one priority, the one that was registered later runs first.
const (
	destinationNAT = -100 - 1
	sourceNAT      = 100 - 1
)

// base returns the Part that depends on no Service.
func (l *Layout) base(n *plan.Node) Part {
	chain := func(name string, rules ...ruleset.Rule) ruleset.Chain {
		return ruleset.Chain{Name: name, Rules: func() []ruleset.Rule { return rules }}
	}
	// kube-proxy's priorities differ by release, and 1.29 fails on a chain that has one of its names and
	// another priority. So base chains have names of our own, which it empties in its first transaction.
	hooked := func(name, kind string, hook uint32, priority int32, rules ...ruleset.Rule) ruleset.Chain {
		c := chain(ownPrefix+name, rules...)
		c.Hook = ruleset.Hook{Type: kind, Number: hook, Priority: priority}
		return c
	}
	check := func(name string) ruleset.Rule { return ruleset.Join(ruleset.New, ruleset.Jump(name)) }
	input := []ruleset.Rule{check(nodePortCheck), check(serviceCheck)}
	if (n.LocalhostNodePorts || l.RouteLocalnet) && n.Family == ipfamily.IPv4 {
		// route_localnet would let neighbours reach this node's loopback services (CVE-2020-8558).
		input = append(input, ruleset.Join(ruleset.Within(l.ip.Destination, ruleset.Is, loopback(n.Family)),
			ruleset.Within(l.ip.Source, ruleset.IsNot, loopback(n.Family)), ruleset.Unanswered, ruleset.Unchanged,
			ruleset.Drop))
	}
	sets := []*Set{
		l.addresses.dispatch, l.addresses.refusals, l.nodePorts.dispatch, l.nodePorts.refusals,
		l.addresses.counters, l.nodePorts.counters, l.clusterIPs, l.nodePortIPs, l.sameDigit, l.droppedNodePorts,
	}
	if n.MakesAddressesLocal() {
		input, sets = append(input, check(clusterIPsCheck)), append(sets, l.healthChecks)
	}
	return Part{
		Chains: []ruleset.Chain{
			// The kernel limits the rate of ICMP errors, so most of a burst of connects would time out.
			chain(rejectChain, ruleset.ResetTCP, l.ip.Reject()),
			chain(serviceCheck, l.addresses.refuse()),
			chain(nodePortCheck, l.nodePorts.refuse(l.toStoppedNodePort(n)),
				ruleset.Join(l.toStoppedNodePort(n), ruleset.Dispatch(&l.droppedNodePorts.Set))),
			chain(clusterIPsCheck, l.guardRules(n)...),
			chain(services, l.addresses.lookUp(), ruleset.Join(l.toNodePortAddress(n), l.nodePorts.lookUp())),
			{Name: hairpin, Rules: func() []ruleset.Rule { return l.hairpinRules(n) }},
			chain(masquerading,
				ruleset.Join(ruleset.Translated, ruleset.Leaving, ruleset.Jump(hairpin)),
				ruleset.Join(ruleset.Unmarked(masqueradeBit(n)), ruleset.Return),
				// The mark goes, or an encapsulated packet would be masqueraded again.
				ruleset.FlipMark(masqueradeBit(n)), ruleset.Masquerade),
			hooked("nat-postrouting", "nat", unix.NF_INET_POST_ROUTING, sourceNAT, ruleset.Jump(masquerading)),
			hooked("nat-prerouting", "nat", unix.NF_INET_PRE_ROUTING, destinationNAT, ruleset.Jump(services)),
			hooked("nat-output", "nat", unix.NF_INET_LOCAL_OUT, destinationNAT, ruleset.Jump(services)),
			hooked("filter-input", "filter", unix.NF_INET_LOCAL_IN, 0, input...),
			hooked("filter-forward", "filter", unix.NF_INET_FORWARD, 0, check(serviceCheck), check(clusterIPsCheck)),
			hooked("filter-output", "filter", unix.NF_INET_LOCAL_OUT, 0, check(serviceCheck), check(clusterIPsCheck)),
		},
		Sets: sets,
		Elements: func(set *Set, yield func(ruleset.Element)) {
			switch {
			case set == l.sameDigit:
				sameDigits(n.Family, yield)
			case set == l.nodePortIPs && !n.NodePorts.All:
				for _, addr := range n.NodePorts.Only {
					yield(ruleset.Element{Key: string(ruleset.Bytes{}.Addr(addr))})
				}
			}
		},
	}
}

// guardRules stop the connections to guarded addresses that no frontend has taken.
func (l *Layout) guardRules(n *plan.Node) (rules []ruleset.Rule) {
	if n.MakesAddressesLocal() {
		// A flow that IPVS carries during a drain is new for as long as it has no answer.
		rules = append(rules, ruleset.Join(ruleset.Confirmed, ruleset.Return),
			ruleset.Join(ruleset.In(l.healthChecks.Key, ruleset.Is, &l.healthChecks.Set), ruleset.Return))
	}
	guarded := ruleset.In(l.clusterIPs.Key, ruleset.Is, &l.clusterIPs.Set)
	rules = append(rules, ruleset.Join(guarded, ruleset.Goto(rejectChain)))
	for _, cidr := range n.ServiceCIDRs {
		rules = append(rules, ruleset.Join(ruleset.Within(l.ip.Destination, ruleset.Is, cidr), ruleset.Drop))
	}
	return rules
}

// healthCheck returns the Part of a health-check port, which answers on guarded addresses too.
func (l *Layout) healthCheck(n *plan.Node, f plan.Frontend) Part {
	if !n.MakesAddressesLocal() {
		return Part{}
	}
	key := ruleset.Bytes{}.Protocol(uint8(f.Protocol)).Port(f.Port)
	return Part{
		Sets:     []*Set{l.healthChecks},
		Elements: func(_ *Set, yield func(ruleset.Element)) { yield(ruleset.Element{Key: string(key)}) },
	}
}

func masqueradeBit(n *plan.Node) uint32 { return 1 << n.MasqueradeBit }

func loopback(family ipfamily.Family) netip.Prefix {
	if family == ipfamily.IPv6 {
		return netip.PrefixFrom(netip.IPv6Loopback(), 128)
	}
	return netip.MustParsePrefix("127.0.0.0/8")
}

// toStoppedNodePort matches the addresses on which a NodePort without endpoints is refused or dropped.
func (l *Layout) toStoppedNodePort(n *plan.Node) ruleset.Rule {
	if n.StopsNodePortsAnywhere {
		return ruleset.ToNode
	}
	return l.toNodePortAddress(n)
}

func (l *Layout) toNodePortAddress(n *plan.Node) ruleset.Rule {
	switch {
	case !n.NodePorts.All:
		return ruleset.In(l.nodePortIPs.Key, ruleset.Is, &l.nodePortIPs.Set)
	case n.LocalhostNodePorts && n.Family == ipfamily.IPv4:
		return ruleset.ToNode
	}
	return ruleset.Join(ruleset.Within(l.ip.Destination, ruleset.IsNot, loopback(n.Family)), ruleset.ToNode)
}

// hairpinRules marks a packet whose source is its new destination: an endpoint
// that is its own client. A rule cannot compare two fields, and a set of every
// endpoint would double the table. So the addresses are compared by their
// hexadecimal digits, from the last, each against the 16 pairs that are equal.
func (l *Layout) hairpinRules(n *plan.Node) (rules []ruleset.Rule) {
	for place := range n.Family.Unspecified().BitLen() / 4 {
		mask := digit(n.Family, place, 0xf)
		pair := ruleset.Tuple{ruleset.Masked(l.ip.Source, mask), ruleset.Masked(l.ip.Destination, mask)}
		rules = append(rules, ruleset.Join(ruleset.In(pair, ruleset.IsNot, &l.sameDigit.Set), ruleset.Return))
	}
	return append(rules, ruleset.Mark(masqueradeBit(n)))
}

func sameDigits(family ipfamily.Family, yield func(ruleset.Element)) {
	pair := func(addr netip.Addr) { yield(ruleset.Element{Key: string(ruleset.Bytes{}.Addr(addr).Addr(addr))}) }
	pair(family.Unspecified())
	for place := range family.Unspecified().BitLen() / 4 {
		for value := byte(1); value <= 0xf; value++ {
			pair(digit(family, place, value))
		}
	}
}

// digit returns the address that is all zeros but for one hexadecimal digit, counted from the right.
func digit(family ipfamily.Family, place int, value byte) netip.Addr {
	raw := family.Unspecified().AsSlice()
	raw[len(raw)-1-place/2] = value << (4 * (place % 2))
	addr, _ := netip.AddrFromSlice(raw)
	return addr
}
