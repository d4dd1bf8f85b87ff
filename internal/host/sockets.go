package host

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Socket is a TCP or UDP socket that a process of the node has open.
type Socket struct {
	Local netip.AddrPort
	UID   int
	// Listening is set for a TCP listener, and Connected for a socket with a peer.
	Listening, Connected bool
}

// Sockets lists those of this network namespace, whichever PID namespace they belong to.
func Sockets() ([]Socket, error) {
	proc, err := procfs.NewFS("/proc/thread-self")
	if err != nil {
		return nil, fmt.Errorf("list sockets: %w", err)
	}
	tcp4, errTCP4 := proc.NetTCP()  //nolint:staticcheck // Its successor, sock_diag, needs a module that a node may lack.
	tcp6, errTCP6 := proc.NetTCP6() //nolint:staticcheck // As above.
	udp4, errUDP4 := proc.NetUDP()
	udp6, errUDP6 := proc.NetUDP6()
	for _, err := range []error{errTCP4, errTCP6, errUDP4, errUDP6} {
		if err != nil && !errors.Is(err, fs.ErrNotExist) { // A kernel without IPv6 has no files for it.
			return nil, fmt.Errorf("list sockets: %w", err)
		}
	}
	var sockets []Socket
	for _, table := range []procfs.NetIPSocket{procfs.NetIPSocket(tcp4), procfs.NetIPSocket(tcp6), procfs.NetIPSocket(udp4), procfs.NetIPSocket(udp6)} {
		for _, s := range table {
			if addr, ok := netip.AddrFromSlice(s.LocalAddr); ok && s.Inode != 0 {
				sockets = append(sockets, Socket{
					Local: netip.AddrPortFrom(addr.Unmap(), uint16(s.LocalPort)), UID: int(s.UID),
					Listening: s.St == unix.BPF_TCP_LISTEN, Connected: s.RemPort != 0,
				})
			}
		}
	}
	return sockets, nil
}
