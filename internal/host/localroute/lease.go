package localroute

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// kube-proxy knows nothing of these routes, so after a rollback they must go by
// themselves. An IPv6 route can expire. An IPv4 route cannot, but an address can,
// and the kernel deletes all routes through a link that loses its last address.

// leaseLink is the link of the leased IPv4 routes. It is a bridge that stays down
// and has no ports.
const leaseLink = "sluice-lease"

// leaseAddress is a loopback address, which no other program takes for the node's.
var leaseAddress = net.IPv4(127, Protocol, 0, 1)

// Renew makes Leased routes last for that long from now. It reports whether each
// must also be Set again for that.
func (t *Table) Renew(lease time.Duration) (setAgain bool, err error) {
	if t.family == ipfamily.IPv6 {
		t.lease = lease
		return true, nil
	}
	link, err := FindLink(leaseLink)
	if link == nil && err == nil {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = leaseLink
		link = &netlink.Bridge{LinkAttrs: attrs}
		err = netlink.LinkAdd(link)
	}
	if err == nil {
		seconds := int(lease.Seconds())
		err = netlink.AddrReplace(link, &netlink.Addr{
			IPNet: netlink.NewIPNet(leaseAddress), Scope: unix.RT_SCOPE_HOST, ValidLft: seconds, PreferedLft: seconds,
		})
	}
	if err != nil {
		return false, fmt.Errorf("set up the link %s: %w", leaseLink, err)
	}
	t.link = link.Attrs().Index
	return false, nil
}

// FindLink returns nil if there is no link of that name.
func FindLink(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("look for %s: %w", name, err)
	}
	return link, nil
}

// EndLease removes all of a family's Leased routes.
func EndLease(family ipfamily.Family) error {
	if family == ipfamily.IPv4 {
		link, err := FindLink(leaseLink)
		if link != nil {
			err = netlink.LinkDel(link)
		}
		if err != nil {
			return fmt.Errorf("delete the link %s: %w", leaseLink, err)
		}
		return nil
	}
	t, err := Open(family, Leased)
	if err != nil {
		return err
	}
	defer t.Close()
	routes, err := t.List()
	for addr := range routes {
		err = errors.Join(err, t.Delete(addr))
	}
	return err
}
