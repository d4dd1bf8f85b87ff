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
	"github.com/sluice/sluice/internal/host/sockets"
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

func readSockets() (socketTable, error) {
	table := socketTable{closeWait: map[port]int{}}
	all, err := sockets.List()
	for s := range all {
		local := port{int(s.Local.Port()), corev1.ProtocolUDP}
		if s.TCP {
			local.protocol = corev1.ProtocolTCP
		}
		switch {
		case s.State == unix.BPF_TCP_CLOSE_WAIT:
			table.closeWait[local]++
		case s.State == unix.BPF_TCP_LISTEN, !s.TCP && s.Remote.Port() == 0:
			table.listeners = append(table.listeners, listener{local, s.Local.Addr(), s.Inode})
		}
	}
	return table, err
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
