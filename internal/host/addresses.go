package host

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// IPVSLink is where kube-proxy's ipvs mode binds the addresses of Services.
const IPVSLink = "kube-ipvs0"

// Addresses returns the node's addresses of one family, sorted. Those on
// IPVSLink are not the node's.
func Addresses(family ipfamily.Family) ([]netip.Addr, error) {
	skipped := 0 // No link has this index.
	link, err := netlink.LinkByName(IPVSLink)
	if err == nil {
		skipped = link.Attrs().Index
	}
	return AddressesOn(family, func(index int) bool { return index != skipped })
}

// AddressesOn returns the addresses of the links that are picked by their index,
// sorted, without the link-local IPv6 ones that every pod's interface adds.
func AddressesOn(family ipfamily.Family, pick func(index int) bool) ([]netip.Addr, error) {
	number := netlink.FAMILY_V4
	if family == ipfamily.IPv6 {
		number = netlink.FAMILY_V6
	}
	list, err := netlink.AddrList(nil, number)
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	var addrs []netip.Addr
	for _, a := range list {
		addr, ok := netip.AddrFromSlice(a.IP)
		if ok && pick(a.LinkIndex) && (family == ipfamily.IPv4 || !addr.IsLinkLocalUnicast()) {
			addrs = append(addrs, addr.Unmap())
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), nil
}

// InterfaceTo returns the interface that leads to addr, or "" if none does.
func InterfaceTo(addr netip.Addr) string {
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 {
		return ""
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return ""
	}
	return link.Attrs().Name
}

// CheckIPv6 says why the node has no IPv6, or returns nil if it has.
func CheckIPv6() error {
	addresses, err := os.ReadFile("/proc/net/if_inet6")
	if err != nil {
		return errors.New("the kernel has no IPv6")
	}
	// A single interface can switch it on again.
	disabled, _ := os.ReadFile("/proc/sys/net/ipv6/conf/all/disable_ipv6")
	if strings.TrimSpace(string(disabled)) == "1" && len(addresses) == 0 {
		return errors.New("net.ipv6.conf.all.disable_ipv6 is 1")
	}
	return nil
}
