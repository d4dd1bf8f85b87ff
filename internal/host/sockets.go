package host

import (
	"fmt"
	"net/netip"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/sockets"
)

// Socket is a TCP or UDP socket that a process of the node has open.
type Socket struct {
	Local netip.AddrPort
	UID   int
	Inode uint64
	// Listening is set for a TCP listener, and Connected for a socket with a peer.
	Listening, Connected bool
}

// Sockets lists those of this network namespace, whichever PID namespace they belong to.
func Sockets() ([]Socket, error) {
	proc, err := procfs.NewFS("/proc/thread-self")
	if err != nil {
		return nil, fmt.Errorf("list sockets: %w", err)
	}
	tcp, udp, err := sockets.Read(proc)
	if err != nil {
		return nil, err
	}
	var open []Socket
	for _, table := range []procfs.NetIPSocket{tcp, udp} {
		for _, s := range table {
			if addr, ok := netip.AddrFromSlice(s.LocalAddr); ok && s.Inode != 0 {
				open = append(open, Socket{
					Local: netip.AddrPortFrom(addr.Unmap(), uint16(s.LocalPort)), UID: int(s.UID), Inode: s.Inode,
					Listening: s.St == unix.BPF_TCP_LISTEN, Connected: s.RemPort != 0,
				})
			}
		}
	}
	return open, nil
}
