package ipvs

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// routeProtocol marks the routes of FixSources. No routing daemon has this number.
	routeProtocol = 83
	// aliasPrefix, and then a time, is the link's alias during a drain.
	aliasPrefix = "sluice: draining since "
)

// link is kube-ipvs0, whose addresses make the kernel hand Service traffic to IPVS.
type link struct{ netlink.Link }

// Present reports whether the node has kube-ipvs0.
func Present() bool {
	link, _ := findLink() // What cannot be found cannot be drained either.
	return link != nil
}

// findLink returns nil if there is none.
func findLink() (*link, error) {
	found, err := netlink.LinkByName(host.IPVSLink)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look for %s: %w", host.IPVSLink, err)
	}
	return &link{found}, nil
}

func (l *link) addresses(family ipfamily.Family) (map[netip.Addr]bool, error) {
	addrs, err := host.AddressesOn(family, func(index int) bool { return index == l.Attrs().Index })
	set := make(map[netip.Addr]bool, len(addrs))
	for _, addr := range addrs {
		set[addr] = true
	}
	return set, err
}

// drainingSince returns the zero time if no drain has begun. The time is kept
// on the link so that it outlives the process.
func (l *link) drainingSince() time.Time {
	since, _ := time.Parse(time.RFC3339, strings.TrimPrefix(l.Attrs().Alias, aliasPrefix))
	return since
}

func (l *link) setDrainingSince(since time.Time) error {
	return netlink.LinkSetAlias(l.Link, aliasPrefix+since.UTC().Format(time.RFC3339))
}

// FixSources makes the node's new connections to the addresses on kube-ipvs0 come
// from one of its own: preferred, if that is one. By the kernel's route they
// would come from the Service's address, to which an endpoint cannot reply
// without masquerading, and they would break when the drain removes it.
func FixSources(family ipfamily.Family, preferred netip.Addr) error {
	l, err := findLink()
	if l == nil {
		return err
	}
	bound, boundErr := l.addresses(family)
	own, ownErr := host.Addresses(family)
	if err := errors.Join(boundErr, ownErr); err != nil || len(bound) == 0 {
		return err
	}
	sources := slices.DeleteFunc(slices.Clone(own), func(addr netip.Addr) bool { return !addr.IsGlobalUnicast() })
	if len(sources) == 0 {
		return fmt.Errorf("the node has no %s address of its own", family)
	}
	source := sources[max(0, slices.Index(sources, preferred))]
	for addr := range bound {
		if slices.Contains(own, addr) {
			continue
		}
		// Beside the kernel's route first, so that the address is never without one.
		ours, kernels := localRoute(addr), localRoute(addr)
		ours.Src = source.AsSlice()
		kernels.LinkIndex, kernels.Protocol, kernels.Priority = l.Attrs().Index, unix.RTPROT_KERNEL, 0
		if err := netlink.RouteReplace(ours); err != nil {
			return fmt.Errorf("add a local route to %s: %w", addr, err)
		}
		if err := unlessGone(netlink.RouteDel(kernels)); err != nil {
			return fmt.Errorf("delete the kernel's route to %s: %w", addr, err)
		}
	}
	return nil
}

// localRoute goes through loopback, since IPv6 takes no route through a link that is down.
func localRoute(addr netip.Addr) *netlink.Route {
	const loopbackIndex = 1
	return &netlink.Route{
		Dst: hostNetwork(addr), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST,
		LinkIndex: loopbackIndex, Protocol: routeProtocol, Priority: 1,
	}
}

func hostNetwork(addr netip.Addr) *net.IPNet { return netlink.NewIPNet(addr.AsSlice()) }

// removeAddress takes the route first: the address is what a later try goes by.
func (l *link) removeAddress(addr netip.Addr) error {
	err := unlessGone(netlink.RouteDel(localRoute(addr)))
	if err == nil {
		err = unlessGone(netlink.AddrDel(l.Link, &netlink.Addr{IPNet: hostNetwork(addr)}))
	}
	if err != nil {
		return fmt.Errorf("remove %s from %s: %w", addr, host.IPVSLink, err)
	}
	return nil
}

// StrayRoutes returns the addresses that have a route of FixSources, and are no
// longer on kube-ipvs0: kube-proxy has removed them, after a rollback during a
// drain. The node still takes them for its own.
func StrayRoutes() (addrs []netip.Addr, err error) {
	filter := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Protocol: routeProtocol}
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE|netlink.RT_FILTER_PROTOCOL)
	for _, route := range routes {
		if addr, ok := netip.AddrFromSlice(route.Dst.IP); ok {
			addrs = append(addrs, addr.Unmap())
		}
	}
	l, linkErr := findLink()
	for _, family := range ipfamily.All() {
		if l != nil && len(addrs) > 0 {
			bound, boundErr := l.addresses(family)
			addrs, err = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return bound[addr] }), errors.Join(err, boundErr)
		}
	}
	return addrs, errors.Join(err, linkErr)
}

func removeStrayRoutes() error {
	addrs, err := StrayRoutes()
	for _, addr := range addrs {
		err = errors.Join(err, unlessGone(netlink.RouteDel(localRoute(addr))))
	}
	return err
}

// unlessGone drops the errors by which the kernel says that a thing is not there.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
