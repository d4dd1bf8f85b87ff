package direct

import (
	"net/netip"

	routing "github.com/vishvananda/netlink"

	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// NextHop returns the router through which the node reaches an address, if there is one.
func NextHop(to netip.Addr) (netip.Addr, bool) {
	routes, err := routing.RouteGet(to.AsSlice())
	if err != nil || len(routes) == 0 {
		return netip.Addr{}, false // The connection will meet the cause.
	}
	hop, found := netip.AddrFromSlice(routes[0].Gw)
	return hop.Unmap(), found
}

// clearRoutes deletes the routes by which the ipvs mode has made an address, or its
// next hop, local for a Service. Conntrack cannot lead a connection past those.
func clearRoutes(to netip.Addr) error {
	table, err := localroute.Open(ipfamily.Of(to), localroute.Leased)
	if err != nil {
		return err
	}
	defer table.Close()
	if err := table.Delete(to); err != nil {
		return err
	}
	if hop, found := NextHop(to); found {
		return table.Delete(hop)
	}
	return nil
}
