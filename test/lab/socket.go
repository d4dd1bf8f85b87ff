package lab

import (
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Sockaddr converts an address for a system call.
func Sockaddr(addr netip.AddrPort) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

// AddrPort is the reverse of Sockaddr.
func AddrPort(addr unix.Sockaddr) netip.AddrPort {
	switch addr := addr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(addr.Addr), uint16(addr.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(addr.Addr), uint16(addr.Port))
	}
	return netip.AddrPort{}
}

// Await waits for poll events or an error on a socket. It looks once more when
// the time is up, so a caller that was not scheduled misses nothing.
func Await(fd int, events int16, limit time.Duration) error {
	deadline := time.Now().Add(limit)
	for {
		left := unix.NsecToTimespec(max(time.Until(deadline), 0).Nanoseconds())
		ready, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: events}}, &left, nil)
		switch {
		case errors.Is(err, unix.EINTR):
		case err == nil && ready == 0:
			return os.ErrDeadlineExceeded
		default:
			return err
		}
	}
}
