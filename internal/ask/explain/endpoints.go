package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

// listEndpoints sorts all that the slices list into those that the rules reach
// and those left out.
func (n Node) listEndpoints(out *report.Frontend, f *Family, claim rules.Claim, reached []trace.Endpoint, localPolicy bool) {
	entry, ejected := n.Entry(claim.Service.Name), f.Ejected(claim.Service.Name)
	listed := map[netip.AddrPort]model.Description{}
	descriptions := entry.Describe(claim.Port.ServicePort, f.Viewpoint)
	for _, d := range descriptions {
		listed[d.Target] = d
	}
	byNodeHints := len(reached) > 0
	for _, e := range reached {
		d := listed[e.Address]
		delete(listed, e.Address)
		byNodeHints = byNodeHints && d.ForThisNode
		out.Endpoints = append(out.Endpoints, report.Endpoint{
			Address: e.Address, Share: e.Share, Masquerade: e.Masquerade, Local: d.Local, Terminating: d.Usable && !d.Ready,
		})
	}
	slices.SortFunc(out.Endpoints, func(a, b report.Endpoint) int { return a.Address.Compare(b.Address) })

	var due []netip.AddrPort // what the rules will reach once they are up to date
	if port := entry.Resolve(f.Viewpoint, ejected).Port(claim.Port.ServicePort); port != nil && localPolicy {
		due = port.Local
	} else if port != nil {
		due = port.Cluster
	}
	for _, d := range descriptions {
		if _, left := listed[d.Target]; !left {
			continue
		}
		if model.Contains(due, d.Target) {
			out.Notes = append(out.Notes, fmt.Sprintf("%v is usable, and not in the rules yet", d.Target))
			continue
		}
		isEjected := ejected != nil && claim.Port.Protocol == model.TCP && ejected(d.Target)
		out.LeftOut = append(out.LeftOut, report.LeftOut{Address: d.Target, Reason: exclusion(d, isEjected, localPolicy, byNodeHints)})
	}
	for _, s := range entry.SlicesWithout(claim.Port.ServicePort, f.Viewpoint) {
		out.Notes = append(out.Notes, portMismatch(s, claim.Port.ServicePort))
	}
}

func portMismatch(s *model.Slice, want model.ServicePort) string {
	label := func(name string, protocol model.Protocol) string {
		return fmt.Sprintf("%q/%s", name, strings.ToUpper(protocol.String()))
	}
	var ports []string
	for _, p := range s.Ports {
		ports = append(ports, label(p.Name, p.Protocol))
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
