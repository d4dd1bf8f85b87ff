package conntrack

import (
	"net"
	"net/netip"

	"github.com/prometheus/procfs"

	"github.com/sluice/sluice/internal/host/sockets"
)

// connection names a TCP socket of the node.
type connection struct{ local, remote netip.AddrPort }

type connections map[connection]bool

// openConnections returns the TCP connections that end on the node, in any state.
func openConnections() (connections, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	tcp, _, err := sockets.Read(proc)
	open := make(connections, len(tcp))
	for _, s := range tcp {
		open[connection{socketEnd(s.LocalAddr, s.LocalPort), socketEnd(s.RemAddr, s.RemPort)}] = true
	}
	return open, err
}

// socketEnd spells an address as conntrack does, also for IPv4 on an IPv6 socket.
func socketEnd(ip net.IP, port uint64) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port))
}
