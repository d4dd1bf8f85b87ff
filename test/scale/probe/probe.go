// Package probe opens TCP connections and tells which address each one reached.
//
// A probe is four packets and no goroutine: the prober itself accepts its
// connection at the far end and reads the address that NAT gave it. It ends the
// connection with a reset, which leaves no TIME_WAIT socket and lets conntrack
// forget it, so that millions of probes use up neither ports nor entries.
package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

// Outcome is how a connection attempt ended.
type Outcome int

// The outcomes of a probe.
const (
	Failed     Outcome = iota // No answer in time, or an error other than a refusal.
	Refused                   // Rejected by a rule.
	Unmodified                // No rule touched it: it arrived at the address that was dialled.
	Forwarded                 // It reached an endpoint.
)

// Result is one probe.
type Result struct {
	Outcome  Outcome
	Endpoint netip.Addr    // Set if Forwarded.
	At       time.Time     // When connect was called.
	Took     time.Duration // From then until the handshake ended.
}

// Server stands in for every endpoint. It is safe for concurrent use.
type Server struct {
	fd, port int

	mu       sync.Mutex
	accepted map[int]int // The far end of a client port's last connection.
}

// Listen listens on all IPv4 addresses of the calling thread's network namespace.
func Listen(port int) (*Server, error) {
	fd, err := socket()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Port: port}), unix.Listen(fd, unix.SOMAXCONN)); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("listen on port %d: %w", port, err)
	}
	return &Server{fd: fd, port: port, accepted: map[int]int{}}, nil
}

// Close stops listening.
func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fd := range s.accepted {
		unix.Close(fd)
	}
	clear(s.accepted)
	return unix.Close(s.fd)
}

// Probe connects to address from the calling thread's network namespace.
// An error is a fault of the prober, never of the path.
func (s *Server) Probe(address netip.Addr, timeout time.Duration) (Result, error) {
	fd, err := socket()
	if err != nil {
		return Result{}, err
	}
	// The port tells the connection from others. Left to connect, probes of two addresses could share one.
	if err := unix.Bind(fd, &unix.SockaddrInet4{}); err != nil {
		unix.Close(fd)
		return Result{}, fmt.Errorf("the prober has no free port: %w", err)
	}
	r := Result{At: time.Now()}
	err = s.connect(fd, address, timeout)
	r.Took = time.Since(r.At)
	if errors.Is(err, unix.ECONNREFUSED) {
		r.Outcome = Refused
	} else if err == nil {
		if far, ok := s.farEnd(int(localAddress(fd).Port())); ok {
			defer unix.Close(far) // After the reset, so that it sends nothing.
			r.Outcome = Unmodified
			if reached := localAddress(far).Addr(); reached != address {
				r.Outcome, r.Endpoint = Forwarded, reached
			}
		}
	}
	reset(fd)
	return r, nil
}

func (s *Server) connect(fd int, address netip.Addr, timeout time.Duration) error {
	err := unix.Connect(fd, &unix.SockaddrInet4{Addr: address.As4(), Port: s.port})
	if !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	// An ICMP error that arrives during the call to connect wakes nobody.
	if err := pendingError(fd); err != nil {
		return err
	}
	if !ready(fd, unix.POLLOUT, timeout) {
		return unix.ETIMEDOUT
	}
	return pendingError(fd)
}

// farEnd returns the accepted socket of the connection from a client port.
func (s *Server) farEnd(port int) (fd int, ok bool) {
	// The handshake's last packet is nearly always in before connect returns.
	deadline := time.Now().Add(time.Second)
	for ; time.Now().Before(deadline); ready(s.fd, unix.POLLIN, time.Millisecond) {
		if fd, ok := s.take(port); ok {
			return fd, true
		}
	}
	return 0, false
}

func (s *Server) take(port int) (fd int, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		fd, peer, err := s.accept()
		if err != nil {
			break
		}
		if unclaimed, ok := s.accepted[peer]; ok {
			unix.Close(unclaimed)
		}
		s.accepted[peer] = fd
	}
	fd, ok = s.accepted[port]
	delete(s.accepted, port)
	return fd, ok
}

func (s *Server) accept() (fd, peerPort int, err error) {
	fd, peer, err := unix.Accept4(s.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	return fd, int(lab.AddrPort(peer).Port()), err
}

func socket() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open a socket: %w", err)
	}
	return fd, nil
}

func reset(fd int) {
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}) // Valid on every TCP socket.
	unix.Close(fd)
}

func pendingError(fd int) error {
	errno, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if errno != 0 {
		return unix.Errno(errno)
	}
	return err
}

func ready(fd int, event int16, timeout time.Duration) bool {
	return lab.Await(fd, event, timeout) == nil
}

func localAddress(fd int) netip.AddrPort {
	address, _ := unix.Getsockname(fd) // Without an address, the probe counts as failed.
	return lab.AddrPort(address)
}
