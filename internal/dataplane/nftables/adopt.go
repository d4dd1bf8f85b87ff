package nftables

import (
	"context"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// adoption is what the table did before the first write.
type adoption struct {
	dataplane.Adopted
	// fromKubeProxy says that frontends lead to kube-proxy's chains.
	fromKubeProxy bool
}

func (p *plane) Adopt(context.Context) (dataplane.Adopted, error) {
	if err := p.drift.readAtStart(); err != nil {
		return dataplane.Adopted{}, err
	}
	if err := p.adopt(); err != nil {
		return dataplane.Adopted{}, err
	}
	return p.adopted.Adopted, nil
}

func (p *plane) adopt() error {
	theirs, err := p.mirror.kubeProxyEndpoints()
	if err == nil {
		p.adopted = p.mirror.adoption(theirs)
	}
	return err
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
	ours := map[plan.Frontend][]netip.AddrPort{}
	for set, elements := range m.contents {
		for key, value := range elements {
			if e, ok := layout.EndpointOf(set, ruleset.Element{Key: key, Value: value}); ok && key != "" {
				f := m.layout.FrontendOf(set, key)
				ours[f] = append(ours[f], e)
			}
		}
	}
	a := &adoption{Adopted: dataplane.Adopted{Endpoints: map[plan.Frontend][]netip.AddrPort{}, Rules: m.size()}}
	for set, elements := range m.contents {
		for key, chain := range elements {
			if set.Role != layout.Dispatch || key == "" {
				continue
			}
			f := m.layout.FrontendOf(set, key)
			endpoints := ours[f]
			if port, _, ok := parseKubeProxyName(chain); ok {
				endpoints, a.fromKubeProxy = slices.Clone(theirs[port]), true
			}
			if slices.SortFunc(endpoints, netip.AddrPort.Compare); len(endpoints) > 0 {
				a.Endpoints[f] = slices.Compact(endpoints)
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
	if words = strings.Split(portText, "/"); len(words) != 4 {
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

// inheritAffinity copies kube-proxy's clients into the affinity maps, just
// before those are used. Without it clients would move once, which is no reason
// to fail a write.
func (p *plane) inheritAffinity(ctx context.Context) {
	entries, err := p.kubeProxyClients()
	batch := kernel.NewBatch(p.table)
	for set, byClient := range entries {
		var list []kernel.Entry
		for _, e := range byClient {
			list = append(list, e)
		}
		batch.FlushSet(set.Name) // What it has is from before a rollback.
		batch.AddEntries(&set.Set, list[:min(len(list), layout.AffinityCapacity)])
	}
	if err == nil {
		_, err = p.session.Commit(batch)
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot take over kube-proxy's ClientIP affinity; clients may move once")
	}
}

// kubeProxyClients reads kube-proxy's sets, of which each endpoint has one. Where
// a client has different pods on a Service's ports, the one last used wins.
func (p *plane) kubeProxyClients() (map[*layout.Set]map[string]kernel.Entry, error) {
	entries := map[*layout.Set]map[string]kernel.Entry{}
	for name := range p.mirror.sets {
		named, endpoint, ok := parseKubeProxyName(name)
		r := p.plan.Service(named.service)
		port := r.Port(model.ServicePort{Name: named.name, Protocol: named.protocol})
		if !ok || port == nil || r.Service.AffinitySeconds == 0 || !model.Contains(port.Cluster, endpoint) && !model.Contains(port.Local, endpoint) {
			continue
		}
		pinned := p.layout.Pinner(r, port)
		err := p.mirror.reader.Elements(name, func(e kernel.Entry) {
			client, _ := netip.AddrFromSlice([]byte(e.Key))
			set, element := pinned(client, endpoint.Addr())
			if entries[set] == nil {
				entries[set] = map[string]kernel.Entry{}
			}
			if e.Left > entries[set][element.Key].Left {
				entries[set][element.Key] = kernel.Entry{Element: element, Left: e.Left}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return entries, nil
}
