package explain

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// connection returns the one to ask about, and describes its client in out.
// Without a source it assumes the client that the frontend is meant for.
func (n Node) connection(m match, claim plan.Claim, from netip.Addr, out *report.Frontend) plan.Connection {
	node := &m.family.Plan.Node
	conn := plan.Connection{Frontend: m.frontend, To: m.address}
	switch {
	case conn.To.IsValid():
	case from.IsLoopback():
		conn.To = from
	case len(node.NodePorts.Only) > 0:
		conn.To = node.NodePorts.Only[len(node.NodePorts.Only)-1]
	}
	out.From = report.Client{Address: from, Kind: report.FromOutside, Assumed: !from.IsValid()}
	if !from.IsValid() && claim.Restricted() && !claim.Closed() {
		from = n.allowedClient(node, claim.SourceRanges)
		out.From.Address = from
		out.Notes = append(out.Notes, fmt.Sprintf("sources outside %v are dropped", claim.SourceRanges))
	}
	switch {
	case from.IsValid():
		out.From.Kind, conn.From = n.classify(node, from)
	case conn.To.IsLoopback():
		out.From.Kind, conn.From.Node = report.FromNode, true
	case claim.Kind == plan.ClusterIP:
		out.From.Kind = report.FromPod
		conn.From = plan.Client{
			Addr: node.Pods.Prefix.Addr(), Interface: strings.TrimSuffix(node.Pods.Interface, "+"),
		}
	}
	return conn
}

// classify says what the plan takes a source for.
func (n Node) classify(node *plan.Node, source netip.Addr) (report.ClientKind, plan.Client) {
	if node.IsLocal(source) {
		return report.FromNode, plan.Client{Addr: source, Node: true}
	}
	client := plan.Client{Addr: source}
	if node.Pods.Interface != "" {
		client.Interface = n.InterfaceTo(source)
	}
	if node.Pods.IsPod(source, client.Interface) {
		return report.FromPod, client
	}
	return report.FromOutside, client
}

// allowedClient returns an address in the ranges, an outside one if it finds any.
func (n Node) allowedClient(node *plan.Node, ranges []netip.Prefix) netip.Addr {
	for _, r := range ranges {
		for _, addr := range []netip.Addr{
			r.Addr(), r.Addr().Next(), model.LastAddr(node.Pods.Prefix).Next(), model.LastAddr(r),
		} {
			if !r.Contains(addr) {
				continue
			}
			if kind, _ := n.classify(node, addr); kind == report.FromOutside {
				return addr
			}
		}
	}
	return ranges[0].Addr()
}
