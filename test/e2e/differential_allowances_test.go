package e2e

import (
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// An allowance is a deliberate difference that probes can see.
type allowance struct {
	// area is its name in docs/differences.md, and in the report of sluice compare.
	area, reason string
	covers       func(*twins, finding) bool
}

// allowances are all the differences that do not fail the differential tests.
var allowances = []allowance{
	{
		"TCP to a Service without endpoints",
		"The kernel limits the rate of ICMP, so most of a burst of connects would time out.",
		func(_ *twins, f finding) bool {
			return f.upstream.only(refusedAnswer, slowRefusal) && f.sluice.only(refusedAnswer)
		},
	},
	{
		"The node's own connects to an empty load balancer IP or externalIP",
		"The node is refused at once, as every other client is.",
		func(t *twins, f finding) bool {
			return t.mode == plan.ModeIPTables && f.design.empty() && f.client.name == "node" &&
				(f.kind == "load balancer" || f.kind == "externalIP") && f.nowRefused()
		},
	},
	{
		"A source outside the ranges of an empty load balancer, in mode nftables",
		"An empty Service refuses everybody, in every mode.",
		func(t *twins, f finding) bool {
			return t.mode == plan.ModeNFTables && f.design.empty() && len(f.design.SourceRanges) > 0 &&
				f.kind != "ClusterIP" && f.nowRefused()
		},
	},
	{
		"Source ranges of one IP family",
		"Whoever lists the clients of a load balancer does not mean to admit a whole other family.",
		func(_ *twins, f finding) bool {
			return f.toBalancer() && f.design.closes(lab.FamilyOf(f.request.To.Addr())) && f.sluice.only(lostAnswer)
		},
	},
	{
		"A load balancer's address in `externalIPs`",
		"Listing the address twice must not lift its source ranges.",
		func(t *twins, f finding) bool {
			return t.mode != plan.ModeNFTables && f.toBalancer() && f.kind == "externalIP" &&
				len(f.design.SourceRanges) > 0 && f.sluice.only(lostAnswer)
		},
	},
	{
		"Other programs' nat rules",
		"Sluice always translates first, as in the iptables mode. In the others, that depends on who came last.",
		func(t *twins, f finding) bool {
			return t.mode != plan.ModeIPTables && t.node.has(marksInNAT) && f.client.name == "local pod" &&
				f.design != nil && f.upstream[lostAnswer]
		},
	},
	{
		"Local traffic policies in mode ipvs",
		"IPVS has one list of servers for all clients. Sluice follows the API, as kube-proxy's other modes do.",
		func(t *twins, f finding) bool {
			switch {
			case t.mode != plan.ModeIPVS || f.design == nil || f.design.empty():
				return false
			case f.kind == "ClusterIP":
				return f.design.InternalLocal && f.upstream.only(refusedAnswer, slowRefusal) &&
					f.sluice.only(lostAnswer)
			}
			inCluster := f.client.name != "outside" && f.sluice.served()
			return f.design.ExternalLocal && (inCluster || !f.design.servesLocally() && f.sluice.only(lostAnswer))
		},
	},
	{
		"A firewall in mode ipvs",
		"IPVS takes packets in INPUT. Translated ones pass FORWARD, where Sluice must not overrule a firewall.",
		func(t *twins, f finding) bool {
			if t.mode != plan.ModeIPVS || f.design == nil || f.client.name == "node" {
				return false
			}
			overEth0 := f.client.name != "local pod"
			return t.node.has(inputPolicy) && f.upstream.only(lostAnswer) ||
				t.node.has(inputRejects) && overEth0 && strings.HasPrefix(f.kind, "NodePort") &&
					f.upstream.only(refusedAnswer, slowRefusal) ||
				t.node.has(forwardNative) && overEth0 && f.sluice[lostAnswer]
		},
	},
	{
		"NOTRACK in mode ipvs",
		"IPVS keeps its own table of connections. Without it, nothing can translate an untracked packet.",
		func(t *twins, f finding) bool {
			return t.mode == plan.ModeIPVS && t.node.has(untrackedRange, nodeLocalCache) &&
				strings.HasSuffix(f.kind, "ClusterIP") && f.request.Protocol == lab.UDP
		},
	},
}

// only reports whether there are no other answers than these.
func (a answers) only(these ...string) bool {
	for answer := range a {
		if !slices.Contains(these, answer) {
			return false
		}
	}
	return true
}

// toBalancer reports whether the door is a load balancer's, whatever else it is.
func (f finding) toBalancer() bool {
	d, to := f.design, f.request.To.Addr()
	return d != nil && d.Type == corev1.ServiceTypeLoadBalancer && d.IngressMode == corev1.LoadBalancerIPModeVIP &&
		to == balancerIPs[lab.FamilyOf(to)]
}

// closes reports whether the source ranges are all of another family, and do not admit all of that.
func (d *design) closes(family lab.Family) bool {
	return len(d.SourceRanges) > 0 && !slices.ContainsFunc(d.SourceRanges, func(text string) bool {
		prefix := netip.MustParsePrefix(text)
		return lab.FamilyOf(prefix.Addr()) == family || prefix.Bits() == 0
	})
}

// servesLocally reports whether an endpoint on node a can take connections.
func (d *design) servesLocally() bool {
	return slices.ContainsFunc(d.Endpoints, func(e endpointDesign) bool {
		return e.usable() && !e.Nameless && slices.Contains([]string{"a1", "a2", "node-a"}, e.Host)
	})
}

// nowRefused reports whether Sluice refuses what is lost under kube-proxy.
func (f finding) nowRefused() bool {
	return f.upstream.only(lostAnswer) && f.sluice.only(refusedAnswer)
}

// allowanceFor returns the area of the allowance that covers a finding, or "".
func (t *twins) allowanceFor(f finding) string {
	for _, a := range t.allowances {
		if a.covers(t, f) {
			return a.area
		}
	}
	return ""
}
