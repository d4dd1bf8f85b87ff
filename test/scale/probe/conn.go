package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

// Conn is both ends of a connection that stays open.
type Conn struct{ client, server int }

// Open connects to address from the calling thread's network namespace.
// No probe may run meanwhile, as it would accept the far end.
func (s *Server) Open(address netip.Addr, timeout time.Duration) (*Conn, error) {
	client, err := socket()
	if err != nil {
		return nil, err
	}
	if err := s.connect(client, address, timeout); err != nil {
		reset(client)
		return nil, fmt.Errorf("connect to %s: %w", address, err)
	}
	for ready(s.fd, unix.POLLIN, timeout) {
		server, peer, err := s.accept()
		if err != nil {
			break
		}
		if peer == int(localAddress(client).Port()) {
			return &Conn{client, server}, nil
		}
		unix.Close(server)
	}
	reset(client)
	return nil, fmt.Errorf("the connection to %s did not arrive", address)
}

// Works reports whether a byte gets through in each direction.
func (c *Conn) Works(timeout time.Duration) bool {
	return passes(c.client, c.server, timeout) && passes(c.server, c.client, timeout)
}

func passes(from, to int, timeout time.Duration) bool {
	data := []byte{0}
	if err := unix.Send(from, data, unix.MSG_NOSIGNAL); err != nil || !ready(to, unix.POLLIN, timeout) {
		return false
	}
	n, _ := unix.Read(to, data) // An error reads nothing.
	return n == 1
}

// Close ends the connection.
func (c *Conn) Close() {
	reset(c.client)
	unix.Close(c.server)
}

// Abandon frees both ends without a packet, so that conntrack goes on counting the connection as open.
func (c *Conn) Abandon() error {
	silence := func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, 1) }
	return errors.Join(silence(c.client), silence(c.server), unix.Close(c.client), unix.Close(c.server))
}

// SendUDP sends one datagram to each target, all from one port of the calling
// thread's network namespace.
func SendUDP(sourcePort int, targets []netip.AddrPort) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open a socket: %w", err)
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{Port: sourcePort}); err != nil {
		return fmt.Errorf("bind UDP port %d: %w", sourcePort, err)
	}
	for _, t := range targets {
		if err := unix.Sendto(fd, nil, 0, lab.Sockaddr(t)); err != nil {
			return fmt.Errorf("send to %s: %w", t, err)
		}
	}
	return nil
}
