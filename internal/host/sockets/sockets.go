// Package sockets lists the TCP and UDP sockets of a network namespace, and names the peer of a Unix one.
package sockets

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"net/netip"
	"slices"

	"github.com/prometheus/procfs"
)

// Socket is a TCP or a UDP socket. Its addresses are spelt as conntrack does, also for IPv4 on an IPv6 socket.
type Socket struct {
	TCP           bool
	Local, Remote netip.AddrPort
	State         int // such as unix.BPF_TCP_LISTEN
	UID           int
	Inode         uint64 // 0 if no process has it any more
}

// List returns those of this network namespace, in both families, whichever PID
// namespace they belong to. After an error it returns those that it could read.
func List() (iter.Seq[Socket], error) {
	proc, err := procfs.NewFS("/proc/thread-self")
	if err != nil {
		return slices.Values([]Socket{}), fmt.Errorf("list sockets: %w", err)
	}
	tcp4, errTCP4 := proc.NetTCP()  //nolint:staticcheck // Its successor, sock_diag, is a module that nodes may lack.
	tcp6, errTCP6 := proc.NetTCP6() //nolint:staticcheck // As above.
	udp4, errUDP4 := proc.NetUDP()
	udp6, errUDP6 := proc.NetUDP6()
	// A kernel without IPv6 has no files for it.
	err = errors.Join(errTCP4, errUDP4, unlessAbsent(errTCP6), unlessAbsent(errUDP6))
	if err != nil {
		err = fmt.Errorf("list sockets: %w", err)
	}
	return func(yield func(Socket) bool) {
		for i, s := range slices.Concat(tcp4, tcp6, procfs.NetTCP(udp4), procfs.NetTCP(udp6)) {
			local, remote := end(s.LocalAddr, s.LocalPort), end(s.RemAddr, s.RemPort)
			if !yield(Socket{i < len(tcp4)+len(tcp6), local, remote, int(s.St), int(s.UID), s.Inode}) {
				return
			}
		}
	}, err
}

func end(ip net.IP, port uint64) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(ip)
	return netip.AddrPortFrom(addr.Unmap(), uint16(port))
}

func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
