package compare

import (
	"net/netip"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// ipvsRules is the virtual services of kube-proxy's ipvs mode, and the ipsets that guard them.
type ipvsRules struct {
	node    *plan.Node
	servers map[plan.Frontend][]netip.AddrPort
	allowed map[plan.Frontend][]netip.Prefix
}

func readIPVS(node *plan.Node, exclude []netip.Prefix) (kernelRules, error) {
	services, err := ipvs.Read(exclude)
	if err != nil {
		return nil, err
	}
	r := &ipvsRules{node: node, servers: map[plan.Frontend][]netip.AddrPort{}}
	for _, service := range services {
		if ipfamily.Of(service.Frontend.Addr) != node.Family {
			continue
		}
		var servers []netip.AddrPort
		for _, server := range service.Servers {
			if server.Weight > 0 {
				servers = append(servers, server.Addr)
			}
		}
		r.servers[service.Frontend] = servers
	}
	r.allowed, err = ipvs.AllowedSources(node.Family)
	return r, err
}

// frontends takes a virtual service on one of the node's addresses for a
// NodePort, unless a Service has that very address.
func (r *ipvsRules) frontends(p *plan.Plan) (found []plan.Frontend, _ error) {
	for f := range r.servers {
		if _, claimed := p.Winner(f); !claimed && r.node.IsLocal(f.Addr) {
			f.Addr = netip.Addr{}
		}
		found = append(found, f)
	}
	return found, nil
}

func (r *ipvsRules) follow(conn plan.Connection) (Fate, error) {
	f := plan.Frontend{Addr: conn.To, Port: conn.Frontend.Port, Protocol: conn.Frontend.Protocol}
	servers, exists := r.servers[f]
	switch allowed, restricted := r.allowed[f]; {
	case !exists:
		return Fate{Verdict: report.NotAService}, nil
	case restricted && !model.Covers(allowed, conn.From.Addr):
		return Fate{Verdict: report.Dropped}, nil
	case len(servers) == 0:
		return Fate{Verdict: report.Rejected}, nil
	}
	return forwarded(servers), nil
}
