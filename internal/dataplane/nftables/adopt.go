package nftables

import (
	"context"
	"net/netip"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// adoption is what the table did before the first write.
type adoption struct {
	dataplane.Adopted
	// fromKubeProxy says that frontends lead to kube-proxy's chains.
	fromKubeProxy bool
}

// Read has only what the mirror has read since the last write.
func (p *plane) Read(context.Context) (dataplane.Adopted, error) {
	if err := p.refresh(); err != nil {
		return dataplane.Adopted{}, err
	}
	theirs, err := p.mirror.kubeProxyEndpoints()
	if err != nil {
		return dataplane.Adopted{}, err
	}
	found := p.mirror.adoption(theirs)
	p.fromKubeProxy = found.fromKubeProxy
	return found.Adopted, nil
}

// kubeProxyEndpoints returns those of each Service port. kube-proxy has a chain
// for each endpoint, or from 1.37, without affinity, a map inside the port's rule.
func (m *mirror) kubeProxyEndpoints() (map[portName][]netip.AddrPort, error) {
	endpoints, portChains := map[portName][]netip.AddrPort{}, map[portName][]string{}
	for name, chain := range m.chains {
		switch port, e, ok := parseKubeProxyName(name); {
		case !ok || !chain.Used:
		case e.IsValid():
			endpoints[port] = append(endpoints[port], e)
		default:
			portChains[port] = append(portChains[port], name)
		}
	}
	for port, chains := range portChains {
		if len(endpoints[port]) > 0 {
			continue
		}
		for _, chain := range chains {
			inline, err := m.reader.InlineEndpoints(chain)
			if err != nil {
				return nil, err
			}
			endpoints[port] = append(endpoints[port], inline...)
		}
	}
	return endpoints, nil
}

// adoption needs a mirror that has just read the whole table. After a rollback
// the table has endpoints of both proxies, and a frontend's verdict says whose count.
func (m *mirror) adoption(theirs map[portName][]netip.AddrPort) *adoption {
	ours := m.layout.Served(m.contents)
	a := &adoption{Adopted: dataplane.Adopted{Endpoints: map[plan.Frontend][]netip.AddrPort{}, Rules: m.size()}}
	for set, elements := range m.contents {
		for key, chain := range elements {
			if set.Role != layout.Dispatch || key == "" {
				continue
			}
			f := m.layout.FrontendOf(set, key)
			endpoints := ours(f, chain)
			if port, _, ok := parseKubeProxyName(chain); ok {
				endpoints, a.fromKubeProxy = model.Union(theirs[port], nil), true
			}
			if len(endpoints) > 0 {
				a.Endpoints[f] = endpoints
			}
		}
	}
	return a
}

// portName is a Service port as kube-proxy names it.
type portName struct {
	service  model.Name
	protocol model.Protocol
	name     string
}

// parseKubeProxyName takes apart the name of one of kube-proxy's chains or sets:
//
//	service-UV4FMZMW-shop/web/tcp/http
//	affinity-LMVE5KOX-shop/web/tcp/http__10.244.0.2/8080
//
// An IPv6 address has dots there in place of its colons.
func parseKubeProxyName(name string) (port portName, endpoint netip.AddrPort, ok bool) {
	if layout.MayHave(name) {
		return port, endpoint, false
	}
	words := strings.SplitN(name, "-", 3)
	portText, endpointText, _ := strings.Cut(words[len(words)-1], "__")
	words = strings.Split(portText, "/")
	if len(words) != 4 {
		return port, endpoint, false
	}
	addrText, numberText, _ := strings.Cut(endpointText, "/")
	addr, err := netip.ParseAddr(addrText)
	if err != nil {
		addr, _ = netip.ParseAddr(strings.ReplaceAll(addrText, ".", ":"))
	}
	number, _ := strconv.ParseUint(numberText, 10, 16) // A Service's own chains have no endpoint.
	port = portName{model.Name{Namespace: words[0], Name: words[1]}, model.ParseProtocol(words[2]), words[3]}
	return port, netip.AddrPortFrom(addr, uint16(number)), true
}
