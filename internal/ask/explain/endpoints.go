package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// reached returns the endpoints that get a share of such connections.
func reached(verdict plan.Verdict, path dataplane.Path, client netip.Addr) (endpoints []report.Endpoint) {
	sum := verdict.Weights.Sum(verdict.Endpoints)
	for _, e := range verdict.Endpoints {
		share := float64(verdict.Weights.Of(e)) / float64(sum)
		if path.Shares != nil {
			share = path.Shares[e]
		}
		if share > 0 {
			endpoints = append(endpoints,
				report.Endpoint{Address: e, Share: share, Masquerade: verdict.Masquerade || e.Addr() == client})
		}
	}
	return endpoints
}

// describeEndpoints adds what the slices say of the endpoints in out, and lists
// those that the verdict leaves out.
func (s *service) describeEndpoints(
	out *report.Frontend, v model.Viewpoint, port model.ServicePort, verdict plan.Verdict,
) {
	descriptions := s.Describe(port, v)
	listed := make(map[netip.AddrPort]model.Description, len(descriptions))
	for _, d := range descriptions {
		listed[d.Target] = d
	}
	byNodeHints := len(out.Endpoints) > 0
	for i := range out.Endpoints {
		e := &out.Endpoints[i]
		d := listed[e.Address]
		e.Place = s.places[e.Address.Addr()]
		e.Local, e.Terminating, byNodeHints = d.Local, d.Usable && !d.Ready, byNodeHints && d.ForThisNode
	}

	var due []netip.AddrPort
	if wanted := s.wanted[port]; wanted != nil && verdict.LocalOnly {
		due = wanted.Local
	} else if wanted != nil {
		due = wanted.Cluster
	}
	for _, d := range descriptions {
		switch {
		case model.Contains(verdict.Endpoints, d.Target):
		case model.Contains(due, d.Target):
			out.Notes = append(out.Notes, fmt.Sprintf("%v is usable, and not in the rules yet", d.Target))
		default:
			out.LeftOut = append(out.LeftOut, report.LeftOut{
				Address: d.Target, Place: s.places[d.Target.Addr()],
				Reason: exclusion(d, s.isEjected(port, d.Target), verdict.LocalOnly, byNodeHints),
			})
		}
	}
	ejected := func(e netip.AddrPort) bool { return s.isEjected(port, e) }
	if i := slices.IndexFunc(verdict.Endpoints, ejected); i >= 0 && model.Contains(due, verdict.Endpoints[i]) {
		out.Notes = append(out.Notes, "endpoints that fail are used all the same, since too few others are left")
	}
	out.Notes = append(out.Notes, missingPort(s.SlicesWithout(port, v), port, len(descriptions) > 0)...)
}

func (s *service) isEjected(port model.ServicePort, e netip.AddrPort) bool {
	return s.ejected != nil && s.ejected(port.Protocol, e).Cause != liveness.None
}

// missingPort describes the slices that lack a port. For a named targetPort, the
// EndpointSlice controller lists in those the pods that have no port of that name.
func missingPort(without []*model.Slice, port model.ServicePort, othersHaveIt bool) (notes []string) {
	protocol, pods := strings.ToUpper(port.Protocol.String()), 0
	for _, slice := range without {
		notes, pods = append(notes, portMismatch(slice, port)), pods+len(slice.Endpoints)
	}
	switch {
	case port.TargetName == "" || pods == 0:
		return notes
	case othersHaveIt:
		return []string{fmt.Sprintf("pods that have no %s port named %q, the Service's targetPort, are left out: %d",
			protocol, port.TargetName, pods)}
	}
	return []string{fmt.Sprintf("no pod has a %s port named %q, which is the Service's targetPort", protocol,
		port.TargetName)}
}

func portMismatch(s *model.Slice, want model.ServicePort) string {
	label := func(name string, protocol model.Protocol) string {
		return fmt.Sprintf("%q/%s", name, strings.ToUpper(protocol.String()))
	}
	const shown = 10
	var ports []string
	for _, p := range s.Ports[:min(len(s.Ports), shown)] {
		ports = append(ports, label(p.Name, p.Protocol))
	}
	if len(s.Ports) > shown {
		ports = append(ports, fmt.Sprintf("and %d more", len(s.Ports)-shown))
	}
	return fmt.Sprintf("the endpoints of slice %s are left out: it has no port %s (it has %s)",
		s.Name, label(want.Name, want.Protocol), cmp.Or(strings.Join(ports, ", "), "none"))
}

func exclusion(d model.Description, ejected, localPolicy, byNodeHints bool) report.Exclusion {
	switch {
	case d.Stale:
		return report.EarlierService
	case !d.Ready && !d.Terminating:
		return report.NotReady
	case d.Usable && localPolicy && !d.Local:
		return report.NotLocal
	case d.Usable && ejected:
		return report.Ejected
	case !d.Ready:
		return report.Terminating
	case d.Weightless:
		return report.ZeroWeight
	case byNodeHints:
		return report.OtherNode
	}
	return report.OtherZone
}
