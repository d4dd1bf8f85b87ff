package plan

import (
	"net/netip"
	"slices"
)

// APIServers are the addresses to which the proxy connects to follow the cluster:
// those of its API server, of the name servers that it asks for them, and of the
// routers on the way. The proxy's own connections can get past any rule, but not past a route. So a
// Service must never make one of these addresses local to the node.
type APIServers []netip.AddrPort

// Has reports whether one of them is at this address, on any port.
func (a APIServers) Has(addr netip.Addr) bool {
	return slices.ContainsFunc(a, func(server netip.AddrPort) bool { return server.Addr() == addr })
}
