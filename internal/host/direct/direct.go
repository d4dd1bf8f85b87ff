// Package direct makes connections that no Service rule touches, whoever wrote it.
//
// Rules translate and refuse only a connection that conntrack takes for new. So
// the connection is entered into conntrack, as one that has been answered, before
// its first packet leaves. That takes no rule of its own, and works the same under
// iptables and nftables, and under the rules of an earlier proxy.
package direct

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// answered is IPS_SEEN_REPLY, with IPS_CONFIRMED, which the kernel has set and refuses to clear.
	answered = 1<<1 | 1<<3
	// firstPacketSeconds is how long an entry waits for the connection.
	firstPacketSeconds = 10
)

// Control is for net.Dialer.ControlContext, with TCP or UDP. It needs CAP_NET_ADMIN.
func Control(ctx context.Context, network, address string, conn syscall.RawConn) error {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	if err := clearRoutes(to.Addr()); err != nil {
		return err
	}
	// Connecting a UDP socket sends nothing, and tells the source that the routes choose.
	routed, err := new(net.Dialer).DialContext(ctx, "udp", address)
	if err != nil {
		return err
	}
	defer routed.Close()
	source, err := netip.ParseAddrPort(routed.LocalAddr().String())
	if err != nil {
		return err
	}
	var bindErr error
	err = conn.Control(func(fd uintptr) { source, bindErr = bind(int(fd), source.Addr()) })
	err = errors.Join(err, bindErr)
	if err != nil {
		return fmt.Errorf("choose a source port: %w", err)
	}

	protocol := uint8(unix.IPPROTO_TCP)
	if strings.HasPrefix(network, "udp") {
		protocol = unix.IPPROTO_UDP
	}
	e := newEncoder()
	tuple(e, nl.CTA_TUPLE_ORIG, protocol, source, to)
	tuple(e, nl.CTA_TUPLE_REPLY, protocol, to, source)
	e.Uint32(nl.CTA_STATUS, answered)
	e.Uint32(nl.CTA_TIMEOUT, firstPacketSeconds)
	create, err := request(nl.IPCTNL_MSG_CT_NEW, netlink.Create|netlink.Excl|netlink.Acknowledge, to, e)
	if err == nil {
		_, err = nfnetlink.Execute(create)
	}
	if err != nil {
		return fmt.Errorf("enter the connection into conntrack: %w", err)
	}
	return nil
}

// bind gives a socket a free port on an address.
func bind(fd int, addr netip.Addr) (netip.AddrPort, error) {
	var local unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16()}
	if addr.Is4() {
		local = &unix.SockaddrInet4{Addr: addr.As4()}
	}
	if err := unix.Bind(fd, local); err != nil {
		return netip.AddrPort{}, err
	}
	local, err := unix.Getsockname(fd)
	port := 0
	switch local := local.(type) {
	case *unix.SockaddrInet4:
		port = local.Port
	case *unix.SockaddrInet6:
		port = local.Port
	}
	return netip.AddrPortFrom(addr, uint16(port)), err
}

// Peer returns where the rules have sent an open TCP connection.
func Peer(from, to netip.AddrPort) (netip.AddrPort, error) {
	e := newEncoder()
	tuple(e, nl.CTA_TUPLE_ORIG, unix.IPPROTO_TCP, from, to)
	get, err := request(nl.IPCTNL_MSG_CT_GET, 0, to, e)
	if err != nil {
		return netip.AddrPort{}, err
	}
	conn, err := nfnetlink.Dial()
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer conn.Close()
	entry, err := conn.Get(get, make([]byte, 8<<10))
	if err != nil {
		return netip.AddrPort{}, err
	}
	reply := nfnetlink.Attrs(nfnetlink.Attributes(entry)).Get(nl.CTA_TUPLE_REPLY)
	sourceKind, _ := addressKinds(to)
	addr, ok := netip.AddrFromSlice(reply.Get(nl.CTA_TUPLE_IP).Get(sourceKind))
	port := reply.Get(nl.CTA_TUPLE_PROTO).Get(nl.CTA_PROTO_SRC_PORT)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}, errors.New("the conntrack entry names no peer")
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port)), nil
}

func newEncoder() *netlink.AttributeEncoder {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	return e
}

func addressKinds(like netip.AddrPort) (source, destination uint16) {
	if like.Addr().Is4() {
		return nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	}
	return nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
}

func tuple(e *netlink.AttributeEncoder, kind uint16, protocol uint8, from, to netip.AddrPort) {
	e.Nested(kind, func(e *netlink.AttributeEncoder) error {
		e.Nested(nl.CTA_TUPLE_IP, func(e *netlink.AttributeEncoder) error {
			source, destination := addressKinds(to)
			e.Bytes(source, from.Addr().AsSlice())
			e.Bytes(destination, to.Addr().AsSlice())
			return nil
		})
		e.Nested(nl.CTA_TUPLE_PROTO, func(e *netlink.AttributeEncoder) error {
			e.Uint8(nl.CTA_PROTO_NUM, protocol)
			e.Uint16(nl.CTA_PROTO_SRC_PORT, from.Port())
			e.Uint16(nl.CTA_PROTO_DST_PORT, to.Port())
			return nil
		})
		return nil
	})
}

func request(
	op uint8, flags netlink.HeaderFlags, to netip.AddrPort, e *netlink.AttributeEncoder,
) (netlink.Message, error) {
	attributes, err := e.Encode()
	family := nfnetlink.Protocol(ipfamily.Of(to.Addr()))
	return nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, op, family, flags, attributes), err
}
