package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// reached returns the endpoints that get a share of such connections.
func reached(verdict plan.Verdict, path dataplane.Path, client netip.Addr) (endpoints []report.Endpoint) {
	for _, e := range verdict.Endpoints {
		share := 1 / float64(len(verdict.Endpoints))
		if path.Shares != nil {
			share = path.Shares[e]
		}
		if share > 0 {
			endpoints = append(endpoints, report.Endpoint{Address: e, Share: share, Masquerade: verdict.Masquerade || e.Addr() == client})
		}
	}
	return endpoints
}

// describeEndpoints adds what the slices say of the endpoints in out, and lists
// those that the verdict leaves out.
func (s *service) describeEndpoints(out *report.Frontend, v model.Viewpoint, port model.ServicePort, verdict plan.Verdict) {
	descriptions := s.Describe(port, v)
	listed := make(map[netip.AddrPort]model.Description, len(descriptions))
	for _, d := range descriptions {
		listed[d.Target] = d
	}
	byNodeHints := len(out.Endpoints) > 0
	for i := range out.Endpoints {
		e := &out.Endpoints[i]
		d := listed[e.Address]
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
			ejected := s.ejected != nil && port.Protocol == model.TCP && s.ejected(d.Target)
			out.LeftOut = append(out.LeftOut, report.LeftOut{Address: d.Target, Reason: exclusion(d, ejected, verdict.LocalOnly, byNodeHints)})
		}
	}
	for _, slice := range s.SlicesWithout(port, v) {
		out.Notes = append(out.Notes, portMismatch(slice, port))
	}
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
	case byNodeHints:
		return report.OtherNode
	}
	return report.OtherZone
}
