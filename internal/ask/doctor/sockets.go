package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/running"
)

// port is a port number of one protocol.
type port struct {
	number   int
	protocol corev1.Protocol
}

func (p port) String() string { return fmt.Sprintf("%d/%s", p.number, p.protocol) }

// listener is a socket that waits for clients.
type listener struct {
	port    port
	address netip.Addr
	inode   uint64
}

// socketTable is what the checks need of the node's sockets.
type socketTable struct {
	listeners []listener
	closeWait map[port]int
}

func readSockets(proc procfs.FS) (socketTable, error) {
	table := socketTable{closeWait: map[port]int{}}
	tcp4, errTCP4 := proc.NetTCP()  //nolint:staticcheck // Its successor, sock_diag, needs a module that a node may lack.
	tcp6, errTCP6 := proc.NetTCP6() //nolint:staticcheck // As above.
	udp4, errUDP4 := proc.NetUDP()
	udp6, errUDP6 := proc.NetUDP6()
	// A kernel without IPv6 has no files for it.
	if err := errors.Join(errTCP4, errUDP4, unlessAbsent(errTCP6), unlessAbsent(errUDP6)); err != nil {
		return table, fmt.Errorf("list sockets: %w", err)
	}
	table.add(corev1.ProtocolTCP, procfs.NetIPSocket(append(tcp4, tcp6...)))
	table.add(corev1.ProtocolUDP, procfs.NetIPSocket(append(udp4, udp6...)))
	return table, nil
}

func (t *socketTable) add(protocol corev1.Protocol, sockets procfs.NetIPSocket) {
	for _, s := range sockets {
		local := port{int(s.LocalPort), protocol}
		switch {
		case s.St == unix.BPF_TCP_CLOSE_WAIT:
			t.closeWait[local]++
		case s.St == unix.BPF_TCP_LISTEN, protocol == corev1.ProtocolUDP && s.RemPort == 0:
			address, _ := netip.AddrFromSlice(s.LocalAddr)
			t.listeners = append(t.listeners, listener{local, address.Unmap(), s.Inode})
		}
	}
}

func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// socketOwners maps socket inodes to the processes that this PID namespace
// shows. The error says that some could not be read; the map is good regardless.
func socketOwners(proc procfs.FS) (map[uint64]procfs.Proc, error) {
	procs, err := proc.AllProcs()
	owners := map[uint64]procfs.Proc{}
	for _, p := range procs {
		targets, readErr := p.FileDescriptorTargets()
		if errors.Is(readErr, fs.ErrPermission) {
			err = readErr
		}
		for _, target := range targets {
			var inode uint64
			if _, scanErr := fmt.Sscanf(target, "socket:[%d]", &inode); scanErr == nil {
				owners[inode] = p
			}
		}
	}
	return owners, err
}

func isProxy(p procfs.Proc) bool {
	_, ok := running.As(p)
	return ok
}
