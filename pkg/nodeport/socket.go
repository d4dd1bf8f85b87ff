package nodeport

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

const (
	backlog = 1024
	// drainBatch bounds the work done for one port at a time, so that a flood
	// starves neither other ports nor callers.
	drainBatch = 64
)

// socket is a bound descriptor.
type socket struct {
	fd       int
	protocol Protocol
}

// reusable reports whether a server that sets SO_REUSEADDR could bind the port.
func reusable(port Port) bool { return tryBind(port, unix.SO_REUSEADDR) == nil }

func inUse(port Port) bool { return errors.Is(tryBind(port), unix.EADDRINUSE) }

// tryBind gives the port back at once.
func tryBind(port Port, options ...int) error {
	s, err := bind(port, options...)
	if err == nil {
		s.close()
	}
	return err
}

// bind opens a socket with options of the level SOL_SOCKET turned on. One that
// holds a port has no SO_REUSEADDR, which would let others bind too.
func bind(port Port, options ...int) (socket, error) {
	var kind int
	switch port.Protocol {
	case TCP:
		kind = unix.SOCK_STREAM
	case UDP:
		kind = unix.SOCK_DGRAM
	default:
		return socket{}, fmt.Errorf("cannot hold protocol %q", port.Protocol)
	}
	if !port.Addr.IsValid() || port.Addr.Port() == 0 {
		return socket{}, errors.New("an address and a port other than 0 are needed")
	}
	family, addr := sockaddr(port.Addr)
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return socket{}, os.NewSyscallError("socket", err)
	}
	s := socket{fd, port.Protocol}
	err = s.configure(family, options)
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, addr))
	}
	if err != nil {
		_ = unix.Close(fd)
		return socket{}, err
	}
	return s, nil
}

func sockaddr(addr netip.AddrPort) (int, unix.Sockaddr) {
	if ip := addr.Addr().Unmap(); ip.Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: ip.As4(), Port: int(addr.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

func (s socket) configure(family int, options []int) error {
	err := unix.SetsockoptInt(s.fd, unix.SOL_IP, unix.IP_FREEBIND, 1) // It covers IPv6 too.
	for _, option := range options {
		err = errors.Join(err, unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, option, 1))
	}
	if family == unix.AF_INET6 {
		err = errors.Join(err, unix.SetsockoptInt(s.fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 1))
	}
	if s.protocol == TCP {
		// Accepted sockets inherit zero linger, so closing one leaves no state.
		err = errors.Join(err, unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	} else {
		// The kernel's least buffer: datagrams queue up while nobody drains them.
		err = errors.Join(err, unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0))
	}
	return os.NewSyscallError("setsockopt", err)
}

// inode identifies the socket in the kernel's table.
func (s socket) inode() uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(s.fd, &stat) // The descriptor is open.
	return stat.Ino
}

func (s socket) listen() error {
	if s.protocol == UDP {
		s.drain() // What came before is no hit.
		return nil
	}
	return os.NewSyscallError("listen", unix.Listen(s.fd, backlog))
}

// pause stops listening, resets queued connections and keeps the port.
func (s socket) pause() {
	if s.protocol == TCP {
		_ = unix.Shutdown(s.fd, unix.SHUT_RD) // It fails only if not listening.
	}
}

// drain discards a batch of what has arrived, and returns how many that was.
func (s socket) drain() int {
	for n := range drainBatch {
		switch err := s.discard(); {
		case err == nil, errors.Is(err, unix.ECONNABORTED):
		case errors.Is(err, unix.EAGAIN):
			return n
		default:
			// Out of descriptors or memory. Resetting the queue needs neither.
			s.pause()
			if s.protocol == TCP {
				_ = s.listen() // The port is ours, and has just been listening.
			}
			return n + 1
		}
	}
	return drainBatch
}

func (s socket) discard() error {
	if s.protocol == UDP {
		var b [1]byte
		_, err := unix.Read(s.fd, b[:])
		return err
	}
	fd, _, err := unix.Accept4(s.fd, unix.SOCK_CLOEXEC)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// close gives up a port that is not listening. A child between fork and exec
// still has a copy of the socket; SO_REUSEADDR lets a server bind in spite of it.
func (s socket) close() {
	_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	_ = unix.Close(s.fd)
}
