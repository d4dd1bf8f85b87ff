// Package localroute makes addresses local to the node by routes in the kernel's
// local table. Unlike an address on a link, a route costs the same however many
// there are, and no other program takes it for one of the node's addresses.
package localroute

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// Protocol marks these routes. No routing daemon has this number.
	Protocol      = 83
	loopbackIndex = 1
)

// Kind is a kind of route, and its metric. The kernel's own routes come before both.
type Kind uint32

// The kinds.
const (
	// Lasting routes stay until they are deleted.
	Lasting Kind = 1
	// Leased routes go by themselves unless they are renewed; see Table.Renew.
	Leased Kind = 2
)

// Table is the routes of one Kind in one family. It belongs to one goroutine.
type Table struct {
	conn   *netlink.Conn
	family ipfamily.Family
	kind   Kind
	link   int           // the index of the link that new routes go through
	lease  time.Duration // of new IPv6 routes
}

// Open changes nothing.
func Open(family ipfamily.Family, kind Kind) (*Table, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Strict: true}) // The kernel then filters a dump.
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket for routes: %w", err)
	}
	return &Table{conn: conn, family: family, kind: kind, link: loopbackIndex}, nil
}

// Close leaves the routes as they are.
func (t *Table) Close() { _ = t.conn.Close() } // Nothing is buffered.

// header returns a struct rtmsg.
func (t *Table) header(bits int, scope byte) []byte {
	family := nfnetlink.Protocol(t.family) // Routes have the same numbers.
	return []byte{family, byte(bits), 0, 0, unix.RT_TABLE_LOCAL, Protocol, scope, unix.RTN_LOCAL, 0, 0, 0, 0}
}

// number is in the host's byte order, unlike netfilter's.
func number(attribute uint16, value uint32) []byte {
	return nfnetlink.Attr(attribute, binary.NativeEndian.AppendUint32(nil, value)...)
}

func (t *Table) change(command netlink.HeaderType, flags netlink.HeaderFlags, to netip.Addr, more ...byte) error {
	_, err := t.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: command, Flags: netlink.Request | netlink.Acknowledge | flags},
		Data: slices.Concat(t.header(to.BitLen(), unix.RT_SCOPE_HOST),
			nfnetlink.Attr(unix.RTA_DST, to.AsSlice()...), number(unix.RTA_PRIORITY, uint32(t.kind)), more),
	})
	return err
}

// Set adds or replaces the route to an address. The node's connections to it come
// from source, if that is set. A Leased route needs a call of Renew first.
func (t *Table) Set(addr, source netip.Addr) error {
	attributes := number(unix.RTA_OIF, uint32(t.link))
	if source.IsValid() {
		attributes = append(attributes, nfnetlink.Attr(unix.RTA_PREFSRC, source.AsSlice()...)...)
	}
	if t.lease > 0 {
		attributes = append(attributes, number(unix.RTA_EXPIRES, uint32(t.lease.Seconds()))...)
	}
	if err := t.change(unix.RTM_NEWROUTE, netlink.Create|netlink.Replace, addr, attributes...); err != nil {
		return fmt.Errorf("add a local route to %s: %w", addr, err)
	}
	return nil
}

// Delete removes the route to an address, if there is one.
func (t *Table) Delete(addr netip.Addr) error {
	if err := t.change(unix.RTM_DELROUTE, 0, addr); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("delete the local route to %s: %w", addr, err)
	}
	return nil
}

// List returns each address that has a route, with its source.
func (t *Table) List() (map[netip.Addr]netip.Addr, error) {
	header := t.header(0, 0)
	replies, err := t.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.RTM_GETROUTE, Flags: netlink.Request | netlink.Dump}, Data: header,
	})
	if err != nil && !errors.Is(err, unix.ENOENT) { // There is no local table before its first route.
		return nil, fmt.Errorf("list the local routes: %w", err)
	}
	routes := make(map[netip.Addr]netip.Addr, len(replies))
	for _, reply := range replies {
		if len(reply.Data) < len(header) || reply.Data[0] != header[0] {
			continue // A kernel without IPv6 answers with the other families' routes.
		}
		route := nfnetlink.Attrs(reply.Data[len(header):])
		addr, ok := netip.AddrFromSlice(route.Get(unix.RTA_DST))
		kind := route.Get(unix.RTA_PRIORITY)
		if ok && len(kind) == 4 && Kind(binary.NativeEndian.Uint32(kind)) == t.kind {
			routes[addr], _ = netip.AddrFromSlice(route.Get(unix.RTA_PREFSRC))
		}
	}
	return routes, nil
}

// List is Table.List for a single use.
func List(family ipfamily.Family, kind Kind) (map[netip.Addr]netip.Addr, error) {
	t, err := Open(family, kind)
	if err != nil {
		return nil, err
	}
	defer t.Close()
	return t.List()
}

// Source picks the source for routes from the node's addresses: preferred, if that
// is one of them. It is unset if none will do.
func Source(addresses []netip.Addr, preferred netip.Addr) netip.Addr {
	if preferred.IsGlobalUnicast() && slices.Contains(addresses, preferred) {
		return preferred
	}
	if i := slices.IndexFunc(addresses, netip.Addr.IsGlobalUnicast); i >= 0 {
		return addresses[i]
	}
	return netip.Addr{}
}
