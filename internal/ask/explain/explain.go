// Package explain says what happens to a connection, and why. The verdict comes
// from the committed plan, the reasons from the model, and the rules on the way
// from the data plane. It reads only snapshots, so it holds up no write.
package explain

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Node is the state that an answer draws on.
type Node struct {
	Families []Family
	Objects  model.Snapshot
	// InterfaceTo returns the interface on which an address's packets arrive.
	InterfaceTo func(netip.Addr) string
}

// Family is one IP family's part of a Node.
type Family struct {
	Plan  *plan.Plan
	Rules dataplane.Rules
	// Ejected and Notes may be nil. Notes says what keeps a Service's rules from
	// being up to date.
	Ejected func(model.Name) model.Ejected
	Notes   func(model.Name) []string
	// Observed may be nil too.
	Observed func(*model.Resolved) model.Observed

	services map[model.Name]*service
}

// service is what all of a Service's frontends have in common.
type service struct {
	model.Entry
	ejected model.Ejected
	wanted  map[model.ServicePort]*model.Port // what the rules will reach once they are up to date
	places  map[netip.Addr]report.Place
	notes   []string
}

// service works each Service out once, however many ports it has.
func (n Node) service(f *Family, name model.Name) *service {
	if s := f.services[name]; s != nil {
		return s
	}
	s := &service{Entry: n.Objects.Entry(name), wanted: map[model.ServicePort]*model.Port{}}
	s.places = s.Places()
	if f.Ejected != nil {
		s.ejected = f.Ejected(name)
	}
	if f.Notes != nil {
		s.notes = f.Notes(name)
	}
	for _, slice := range s.InheritedSlices(f.Plan.Node.Family) {
		s.notes = append(s.notes,
			fmt.Sprintf("slice %s is an earlier Service's, and counts until this one has a slice of its own", slice))
	}
	if r := s.Resolve(f.Plan.Node.Viewpoint, s.ejected); r != nil {
		for i := range r.Ports {
			s.wanted[r.Ports[i].ServicePort] = &r.Ports[i]
		}
	}
	f.services[name] = s
	return s
}

// Explain answers a query, in time linear in the answer. It fails on a target
// that cannot be read, and when ctx ends.
func (n Node) Explain(ctx context.Context, q report.Query) (report.Explanation, error) {
	n.Families = slices.Clone(n.Families)
	for i := range n.Families {
		n.Families[i].services = map[model.Name]*service{}
	}
	answer, target := report.Explanation{Target: q.Target}, normalize(q.Target)
	found, miss, err := n.find(target)
	if err != nil {
		return answer, err
	}
	if len(found) == 0 {
		answer.Frontends, answer.Suggestions = []report.Frontend{miss}, n.alternatives(target, miss)
		return answer, nil
	}
	from := q.From.Unmap().WithZone("")
	if from.IsValid() {
		otherFamily := func(m match) bool { return m.family.Plan.Node.Family != ipfamily.Of(from) }
		if same := slices.DeleteFunc(slices.Clone(found), otherFamily); len(same) > 0 {
			found = same
		} else {
			answer.Notes = append(answer.Notes,
				fmt.Sprintf("%v is of the other IP family, so a source is assumed", from))
			from = netip.Addr{}
		}
	}
	for _, m := range found {
		frontend, err := n.follow(m, from)
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return answer, err
		}
		answer.Frontends = append(answer.Frontends, frontend)
	}
	return answer, nil
}

// Verdicts has the word for each action of a plan.
var Verdicts = map[plan.Action]report.Verdict{
	plan.Ignore: report.NotAService, plan.Forward: report.Forwarded, plan.Reject: report.Rejected,
	plan.Drop: report.Dropped,
}

func (n Node) follow(m match, from netip.Addr) (report.Frontend, error) {
	f := m.family
	claim, _ := f.Plan.Winner(m.frontend)
	name := claim.Service.Name
	s := n.service(f, name)
	out := report.Frontend{
		Service: name.String(), PortName: claim.Port.Name, Kind: report.FrontendKind(claim.Kind.String()),
		Family:  string(f.Plan.Node.Family),
		Address: m.address, Port: m.frontend.Port, Protocol: strings.ToUpper(m.frontend.Protocol.String()),
		Notes: slices.Clone(s.notes),
	}
	for _, loser := range f.Plan.Losers(m.frontend) {
		out.Notes = append(out.Notes, fmt.Sprintf("%v also claims this address and port, and loses to %v", loser, name))
	}
	if claim.Kind == plan.LoadBalancer && claim.Closed() {
		out.Notes = append(out.Notes,
			fmt.Sprintf("closed to all: none of the Service's loadBalancerSourceRanges is %s", out.Family))
	}
	conn := n.connection(m, claim, from, &out)
	verdict := f.Plan.Verdict(conn)
	path, err := f.Rules.Path(conn)
	if err != nil {
		return out, fmt.Errorf("follow the rules of %v: %w", m.frontend, err)
	}
	out.Verdict, out.Reason, out.Rules = Verdicts[cmp.Or(verdict.Action, path.Stop)], string(verdict.Reason), path.Rules
	if verdict.Action == plan.Forward {
		out.Scheduler = claim.Scheduler.String()
	}
	if verdict.Action == plan.Forward && !path.NoAffinity {
		out.AffinitySeconds = int(claim.Service.AffinitySeconds)
	}
	if verdict.Action != plan.Ignore && verdict.Reason != plan.SourceNotAllowed {
		out.Endpoints = reached(verdict, path, conn.From.Addr)
		var observed model.Observed
		if f.Observed != nil {
			observed = f.Observed(claim.Resolved)
		}
		explainShares(out.Endpoints, claim.Port, verdict, observed)
		s.describeEndpoints(&out, f.Plan.Node.Viewpoint, claim.Port.ServicePort, verdict)
	}
	return out, nil
}
