package ipvs

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// aliasPrefix, and then a time, is the link's alias during a drain.
const aliasPrefix = "sluice: draining since "

// link is kube-ipvs0, whose addresses make the kernel hand Service traffic to IPVS.
type link struct{ netlink.Link }

// Find reports whether the node has kube-ipvs0. It fails if it cannot tell.
func Find() (bool, error) {
	link, err := findLink()
	return link != nil, err
}

// Present is Find for a caller that only takes precautions, which do no harm
// without the link. So a failed look counts as a yes.
func Present() bool {
	found, err := Find()
	return found || err != nil
}

// findLink returns nil if there is none.
func findLink() (*link, error) {
	found, err := localroute.FindLink(host.IPVSLink)
	if found == nil {
		return nil, err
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
	source := localroute.Source(own, preferred)
	if !source.IsValid() {
		return fmt.Errorf("the node has no %s address of its own", family)
	}
	routes, err := localroute.Open(family, localroute.Lasting) // The address needs it even after a rollback.
	if err != nil {
		return err
	}
	defer routes.Close()
	for addr := range bound {
		if slices.Contains(own, addr) {
			continue
		}
		// Beside the kernel's route first, so that the address is never without one.
		if err := routes.Set(addr, source); err != nil {
			return err
		}
		if err := unlessGone(netlink.RouteDel(&netlink.Route{
			Dst: hostNetwork(addr), Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: unix.RT_SCOPE_HOST,
			LinkIndex: l.Attrs().Index, Protocol: unix.RTPROT_KERNEL,
		})); err != nil {
			return fmt.Errorf("delete the kernel's route to %s: %w", addr, err)
		}
	}
	return nil
}

func hostNetwork(addr netip.Addr) *net.IPNet { return netlink.NewIPNet(addr.AsSlice()) }

// removeAddress takes the route first: the address is what a later try goes by.
func (l *link) removeAddress(addr netip.Addr) error {
	err := removeRoute(addr)
	if err == nil {
		err = unlessGone(netlink.AddrDel(l.Link, &netlink.Addr{IPNet: hostNetwork(addr)}))
	}
	if err != nil {
		return fmt.Errorf("remove %s from %s: %w", addr, host.IPVSLink, err)
	}
	return nil
}

// removeRoute undoes FixSources for one address.
func removeRoute(addr netip.Addr) error {
	routes, err := localroute.Open(ipfamily.Of(addr), localroute.Lasting)
	if err != nil {
		return err
	}
	defer routes.Close()
	return routes.Delete(addr)
}

// StrayRoutes returns the addresses that have a route of FixSources, and are no
// longer on kube-ipvs0: kube-proxy has removed them, after a rollback during a
// drain. The node still takes them for its own.
func StrayRoutes() (addrs []netip.Addr, err error) {
	l, err := findLink()
	for _, family := range ipfamily.All() {
		routes, listErr := localroute.List(family, localroute.Lasting)
		err = errors.Join(err, listErr)
		if l != nil && len(routes) > 0 {
			bound, boundErr := l.addresses(family)
			maps.DeleteFunc(routes, func(addr, _ netip.Addr) bool { return bound[addr] })
			err = errors.Join(err, boundErr)
		}
		addrs = append(addrs, slices.SortedFunc(maps.Keys(routes), netip.Addr.Compare)...)
	}
	return addrs, err
}

func removeStrayRoutes() error {
	addrs, err := StrayRoutes()
	for _, addr := range addrs {
		err = errors.Join(err, removeRoute(addr))
	}
	return err
}

// unlessGone drops the errors by which the kernel says that a thing is not there.
func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EADDRNOTAVAIL) ||
		errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
