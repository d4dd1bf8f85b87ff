// Package direct makes connections that no Service rule touches, whoever wrote it.
//
// Rules translate and refuse only a connection that conntrack takes for new. So
// the connection is entered into conntrack, as one that has been answered, before
// its first packet leaves. That takes no rule of its own, and works the same under
// iptables and nftables, and under the rules of an earlier proxy.
package direct

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"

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
	_, err = nfnetlink.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_NEW,
		nfnetlink.Protocol(ipfamily.Of(to.Addr())), unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK,
		nfnetlink.Tuple(nl.CTA_TUPLE_ORIG, protocol, source, to),
		nfnetlink.Tuple(nl.CTA_TUPLE_REPLY, protocol, to, source),
		nfnetlink.Uint32(nl.CTA_STATUS, answered), nfnetlink.Uint32(nl.CTA_TIMEOUT, firstPacketSeconds)))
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
	var conn nfnetlink.Conn
	defer conn.Close()
	get := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET,
		nfnetlink.Protocol(ipfamily.Of(to.Addr())), 0, nfnetlink.Tuple(nl.CTA_TUPLE_ORIG, unix.IPPROTO_TCP, from, to))
	entry, err := conn.Get(get, make([]byte, 8<<10))
	peer := entry.Get(nl.CTA_TUPLE_REPLY).Source()
	if err == nil && !peer.IsValid() {
		err = errors.New("the conntrack entry names no peer")
	}
	return peer, err
}
