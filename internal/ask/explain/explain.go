// Package explain says what happens to a connection, and why. The "what" comes
// from following a packet through the very rule text that is written to the
// kernel; only the reasons come from the model.
package explain

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Node is the state that an answer draws on. It must not change meanwhile.
type Node struct {
	Families []Family
	Entry    func(model.Name) model.Entry
	// InterfaceTo returns the interface on which an address's packets arrive.
	InterfaceTo func(netip.Addr) string
}

// Family is one IP family's part of a Node.
type Family struct {
	Name      string
	Rules     *rules.Ruleset
	Viewpoint model.Viewpoint
	Addresses []netip.Addr // the node's own
	NodePorts rules.NodePortAddresses
	Ejected   func(model.Name) model.Ejected
	// Notes says what keeps a Service's rules from being up to date.
	Notes func(model.Name) []string
}

func (f *Family) isLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(f.Addresses, addr)
}

// Explain answers a query. It leaves similar Service names to Suggest, which is slower
// and needs no lock. It fails only on a target that cannot be read.
func (n Node) Explain(q report.Query) (report.Explanation, error) {
	answer := report.Explanation{Target: q.Target}
	found, miss, err := n.find(normalize(q.Target))
	if err != nil {
		return answer, err
	}
	from := q.From.Unmap().WithZone("")
	otherFamily := func(m match) bool { return m.family.Viewpoint.Family != ipfamily.Of(from) }
	if from.IsValid() {
		if same := slices.DeleteFunc(slices.Clone(found), otherFamily); len(same) > 0 {
			found = same
		} else if len(found) > 0 {
			answer.Notes = append(answer.Notes, fmt.Sprintf("%v is of the other IP family, so a source is assumed", from))
			from = netip.Addr{}
		}
	}
	for _, m := range found {
		frontend, err := n.follow(m, from)
		if err != nil {
			return answer, err
		}
		answer.Frontends = append(answer.Frontends, frontend)
	}
	if len(found) == 0 {
		answer.Frontends, answer.Suggestions = []report.Frontend{miss}, n.alternatives(normalize(q.Target), miss)
	}
	return answer, nil
}

func (n Node) follow(m match, from netip.Addr) (report.Frontend, error) {
	f := m.family
	claim, _ := f.Rules.Winner(m.frontend)
	name := claim.Service.Name
	out := report.Frontend{
		Service: name.String(), PortName: claim.Port.Name, Kind: report.FrontendKind(claim.Kind.String()), Family: f.Name,
		Address: m.address, Port: m.frontend.Port, Protocol: strings.ToUpper(m.frontend.Protocol.String()),
		Notes: f.Notes(name),
	}
	for _, loser := range f.Rules.Losers(m.frontend) {
		out.Notes = append(out.Notes, fmt.Sprintf("%v also claims this address and port, and loses to %v", loser, name))
	}
	packet := n.packet(m, claim, from, &out)
	options := f.Rules.Options()
	result, err := trace.Follow(f.Rules.Chain, rules.Jumps(options), packet)
	if err != nil {
		return out, fmt.Errorf("follow the rules of %v: %w", m.frontend, err)
	}
	localPolicy := false
	for _, step := range result.Path {
		out.Rules = append(out.Rules, report.Rule{Table: step.Chain.Table, Chain: step.Chain.Name, Index: step.Index, Text: step.Rule})
		localPolicy = localPolicy || strings.HasPrefix(step.Chain.Name, rules.LocalPrefix)
	}
	switch {
	case len(result.Endpoints) > 0:
		out.Verdict = report.Forwarded
		if !options.Lacks.Recent {
			out.AffinitySeconds = int(claim.Service.AffinitySeconds)
		}
	case result.Verdict == "REJECT":
		out.Verdict, out.Reason = report.Rejected, "no usable endpoints"
	case result.Verdict == "DROP" && claim.Kind == rules.LoadBalancer && refused(claim, options, packet.Source):
		out.Verdict, out.Reason = report.Dropped, "the source is outside loadBalancerSourceRanges"
		return out, nil
	case result.Verdict == "DROP" && claim.Kind == rules.NodePort && !servesNodePorts(f, packet.Destination):
		out.Verdict, out.Reason = report.Dropped, "NodePorts are not served on this address"
		return out, nil
	case result.Verdict == "DROP":
		out.Verdict, out.Reason, localPolicy = report.Dropped, "the traffic policy is Local, and this node has no usable endpoint", true
	default:
		out.Verdict, out.Reason = report.NotAService, "NodePorts are not served on this address"
		return out, nil
	}
	n.listEndpoints(&out, f, claim, result.Endpoints, localPolicy)
	return out, nil
}

func refused(claim rules.Claim, o rules.Options, source netip.Addr) bool {
	asNode := model.Covers(claim.SourceRanges, o.NodeIP) && slices.Contains(claim.LoadBalancerIPs, source)
	return len(claim.SourceRanges) > 0 && !model.Covers(claim.SourceRanges, source) && !asNode
}

func servesNodePorts(f *Family, addr netip.Addr) bool {
	if f.NodePorts.All {
		return !addr.IsLoopback() || f.Rules.Options().LocalhostNodePorts
	}
	return slices.Contains(f.NodePorts.Only, addr)
}

// packet builds the connection's first packet, and describes its source in out.
func (n Node) packet(m match, claim rules.Claim, from netip.Addr, out *report.Frontend) trace.Packet {
	f, pods := m.family, m.family.Rules.Options().Pods
	p := trace.Packet{Source: from, Destination: m.address, Protocol: m.frontend.Protocol, Port: m.frontend.Port}
	switch {
	case p.Destination.IsValid():
	case from.IsLoopback():
		p.Destination = from
	case len(f.NodePorts.Only) > 0:
		p.Destination = f.NodePorts.Only[len(f.NodePorts.Only)-1]
	}
	p.ToNode = claim.Kind == rules.NodePort || f.isLocal(p.Destination)
	out.From = report.Client{Address: from, Kind: report.FromOutside, Assumed: !from.IsValid()}
	if !from.IsValid() && claim.Kind == rules.LoadBalancer && len(claim.SourceRanges) > 0 {
		from = n.allowedClient(f, claim.SourceRanges)
		p.Source, out.From.Address = from, from
		out.Notes = append(out.Notes, fmt.Sprintf("sources outside %v are dropped", claim.SourceRanges))
	}
	switch {
	case from.IsValid():
		out.From.Kind, p.Interface = n.classify(f, from)
	case p.Destination.IsLoopback():
		out.From.Kind = report.FromNode
	case claim.Kind == rules.ClusterIP:
		out.From.Kind, p.Source, p.Interface = report.FromPod, pods.Prefix.Addr(), strings.TrimSuffix(pods.Interface, "+")
	}
	p.FromNode = out.From.Kind == report.FromNode
	return p
}

// classify says what the rules take a source for, and on which interface it arrives.
func (n Node) classify(f *Family, source netip.Addr) (report.ClientKind, string) {
	if f.isLocal(source) {
		return report.FromNode, ""
	}
	pods, arrival := f.Rules.Options().Pods, n.InterfaceTo(source)
	prefix, wild := strings.CutSuffix(pods.Interface, "+")
	onPodInterface := pods.Interface != "" && (arrival == prefix || wild && strings.HasPrefix(arrival, prefix))
	if onPodInterface || pods.Prefix.Contains(source) {
		return report.FromPod, arrival
	}
	return report.FromOutside, arrival
}

// allowedClient returns an address in the ranges, an outside one if it finds any.
func (n Node) allowedClient(f *Family, ranges []netip.Prefix) netip.Addr {
	pods := f.Rules.Options().Pods.Prefix
	for _, r := range ranges {
		for _, addr := range []netip.Addr{r.Addr(), r.Addr().Next(), lastAddr(pods).Next(), lastAddr(r)} {
			if !r.Contains(addr) {
				continue
			}
			if kind, _ := n.classify(f, addr); kind == report.FromOutside {
				return addr
			}
		}
	}
	return ranges[0].Addr()
}

// lastAddr returns the zero address for the zero prefix.
func lastAddr(p netip.Prefix) netip.Addr {
	bytes := p.Addr().AsSlice()
	for bit := max(p.Bits(), 0); bit < 8*len(bytes); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}
