package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	routing "github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// WatchAddresses calls changed at once, and then whenever the node's links, or its
// addresses of a family, may have changed, until ctx ends or the subscription fails.
//
// gained says that the kernel has begun to take an address for the node's own. That
// is not the same as a longer list: the address may have been away for just a
// moment, be local by a route alone, or have been listed while it was tentative.
func WatchAddresses(ctx context.Context, family ipfamily.Family, changed func(gained bool)) error {
	groups := uint32(unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE)
	if family == ipfamily.IPv6 {
		groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE
	}
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		return fmt.Errorf("subscribe to the node's addresses: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })() // That ends the Receive.
	changed(false)
	for {
		events, err := conn.Receive()
		switch {
		case ctx.Err() != nil:
			return nil // The error is that of the closed socket.
		case errors.Is(err, unix.ENOBUFS): // Events were lost.
			changed(true)
		case err != nil:
			return fmt.Errorf("follow the node's addresses: %w", err)
		}
		for _, event := range events {
			switch event.Header.Type {
			case unix.RTM_NEWROUTE:
				if makesLocal(event.Data) {
					changed(true)
				}
			case unix.RTM_NEWADDR, unix.RTM_DELADDR, unix.RTM_NEWLINK, unix.RTM_DELLINK:
				changed(false)
			}
		}
	}
}

// makesLocal reports whether a route makes addresses the node's own. Those of
// Services do not count, nor do the link-local ones that every pod's interface adds.
func makesLocal(route []byte) bool {
	if len(route) < unix.SizeofRtMsg {
		return false
	}
	if header := nl.DeserializeRtMsg(route); header.Type != unix.RTN_LOCAL || header.Protocol == localroute.Protocol {
		return false
	}
	to, _ := netip.AddrFromSlice(nfnetlink.Attrs(route[unix.SizeofRtMsg:]).Get(unix.RTA_DST))
	return !to.Is6() || !to.IsLinkLocalUnicast()
}

// IsLocal reports whether the kernel takes an address for the node's own, as it
// does one that has a local route and is on no link.
func IsLocal(addr netip.Addr) bool {
	routes, err := routing.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
