package model

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
)

const dnsPort = 53

// SetAPIServers gives the addresses that the source connects to, its name servers among them.
func (u *Update) SetAPIServers(addresses []netip.AddrPort) { u.apiServers = addresses }

// APIServers returns what SetAPIServers last gave, in both families.
func (s Snapshot) APIServers() []netip.AddrPort { return s.apiServers }

// setAPIServers returns the changes of the Services on the old addresses and the new.
func (s *Store) setAPIServers(servers []netip.AddrPort) (changes []Change) {
	concerned := slices.Concat(s.apiServers, servers)
	s.apiServers = servers
	for name, service := range s.services.All() {
		if len(service.apiServersAmong(concerned)) > 0 || service.isGatewayTo(concerned) {
			changes = append(changes, Change{Service: name, Families: ipfamily.All()})
		}
	}
	return changes
}

// apiServersAmong returns the API servers whose addresses the Service has, and leaves alone
// while it is empty: it could only refuse their clients, the kubelet among them.
// A ClusterIP is nobody else's address, and source ranges must hold, so those stay.
func (s *Service) apiServersAmong(servers []netip.AddrPort) []netip.AddrPort {
	return filter(servers, func(server netip.AddrPort) bool {
		if slices.Contains(s.LoadBalancerIPs, server.Addr()) {
			_, restricted := s.sourcesIn(ipfamily.Of(server.Addr()))
			return !restricted
		}
		return slices.Contains(s.ExternalIPs, server.Addr())
	})
}

// around returns prefixes that hold all that p does, except the API servers.
func around(p netip.Prefix, servers []netip.AddrPort) []netip.Prefix {
	switch {
	case !slices.ContainsFunc(servers, func(server netip.AddrPort) bool { return p.Contains(server.Addr()) }):
		return []netip.Prefix{p}
	case p.IsSingleIP():
		return nil
	}
	low, high := netip.PrefixFrom(p.Addr(), p.Bits()+1), netip.PrefixFrom(LastAddr(p), p.Bits()+1).Masked()
	return append(around(low, servers), around(high, servers)...)
}

// gateway is the Service by whose ClusterIP the source reaches the API server, with
// the last slices that had a ready endpoint. The last API server to stop takes its
// endpoint away. If the rules followed that, a proxy that starts on them would have
// no way to hear of the server's return.
type gateway struct {
	service Name
	slices  []*Slice
}

func hasReady(s *Slice) bool {
	return slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { return e.Ready })
}

func (s *Service) isGatewayTo(servers []netip.AddrPort) bool {
	return s != nil && slices.ContainsFunc(servers, func(server netip.AddrPort) bool {
		return slices.Contains(s.ClusterIPs, server.Addr()) && server.Port() != dnsPort
	})
}

// followGateway takes the changes of one Apply.
func (s *Store) followGateway(changes []Change) {
	seen := map[Name]bool{}
	for _, c := range changes {
		switch service, _ := s.services.Get(c.Service); {
		case seen[c.Service]:
		case service.isGatewayTo(s.apiServers):
			seen[c.Service], s.gateway = true, gateway{c.Service, s.Entry(c.Service).Slices}
		case c.Service == s.gateway.service:
			s.gateway = gateway{}
		}
	}
}
