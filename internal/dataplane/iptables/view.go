package iptables

import (
	"io"
	"iter"
	"net/netip"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// view shows one snapshot of the rules.
type view struct {
	rules rules.View
	node  *plan.Node
}

// Render writes input for iptables-restore.
func (v view) Render(w io.Writer) error {
	return iptrestore.Render(w, v.rules.Chains(), rules.Jumps(v.rules.Options()))
}

// follow sends a connection's first packet through the rules' text.
func (v view) follow(conn plan.Connection) (trace.Result, error) {
	return trace.Follow(v.rules.Chain, rules.Jumps(v.rules.Options()), trace.Packet{
		Source: conn.From.Addr, Destination: conn.To, Protocol: conn.Frontend.Protocol, Port: conn.Frontend.Port,
		Interface: conn.From.Interface, FromNode: conn.From.Node,
		ToNode:    !conn.Frontend.Addr.IsValid() || v.node.IsLocal(conn.To),
		OneClient: conn.From.Addr.IsValid(),
	})
}

// stops has the targets that end a connection.
var stops = map[string]plan.Action{"REJECT": plan.Reject, "DROP": plan.Drop}

// Path implements dataplane.Rules.
func (v view) Path(conn plan.Connection) (dataplane.Path, error) {
	result, err := v.follow(conn)
	// Shares are uneven after a withdrawal, and without the statistic match.
	path := dataplane.Path{
		Shares: map[netip.AddrPort]float64{}, NoAffinity: v.rules.Options().Lacks.Recent, Stop: stops[result.Verdict],
	}
	for _, e := range result.Endpoints {
		path.Shares[e.Address] += e.Share
	}
	for _, step := range result.Path {
		path.Rules = append(path.Rules,
			report.Rule{Table: step.Chain.Table, Chain: step.Chain.Name, Index: step.Index, Text: step.Rule})
	}
	return path, err
}

// Chain looks in nat and filter, which have some names in common.
func (v view) Chain(name string) (chain dataplane.Chain, found bool) {
	if owner := v.rules.Owner(name); owner != nil {
		return dataplane.Chain{Service: owner.Service, Port: owner.Port}, true
	}
	for _, table := range []string{rules.NAT, rules.Filter} {
		texts, ok := v.rules.Chain(iptrestore.Chain{Table: table, Name: name})
		found = found || ok
		for i, text := range texts {
			chain.Rules = append(chain.Rules, report.Rule{Table: table, Chain: name, Index: i + 1, Text: text})
		}
	}
	return chain, found
}

// ChainNames yields a name once for each table that has it.
func (v view) ChainNames() iter.Seq[string] {
	return func(yield func(string) bool) {
		for chain := range v.rules.Chains() {
			if !yield(chain.Name) {
				return
			}
		}
	}
}
