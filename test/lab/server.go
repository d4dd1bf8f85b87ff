package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Server is a backend. It answers each new TCP connection, each later byte on
// one, and each UDP datagram with a line "NAME SOURCE-IP OWN-IP:PORT".
type Server struct {
	ns     *Namespace
	ctx    context.Context
	cancel context.CancelFunc
	bound  []boundSocket
	once   sync.Once
	// probeAfter is a time.Duration; see ProbeIdleClients.
	probeAfter atomic.Int64
}

type boundSocket struct {
	io.Closer
	network string
	port    uint16
}

// Serve answers under the namespace's name on TCP and UDP ports, on all its
// addresses of both families.
func (ns *Namespace) Serve(ports ...int32) (*Server, error) {
	s := &Server{ns: ns}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	for _, port := range ports {
		if err := ns.Do(func() error { return s.listen(uint16(port)) }); err != nil {
			s.Close()
			return nil, fmt.Errorf("%s: %w", ns.Name, err)
		}
	}
	return s, nil
}

// ProbeIdleClients makes the server repeat its answer on each new TCP connection
// that has been idle so long, and then at doubling intervals. A client that has
// gone answers with a reset.
//
// Without that, a connection whose reset was lost stays open for good, and the
// next one with the same addresses and ports loses its first SYN to it. TCP's own
// keep-alive would do the same, but not in less than a second.
func (s *Server) ProbeIdleClients(after time.Duration) { s.probeAfter.Store(int64(after)) }

// Close frees the ports and ends all connections.
func (s *Server) Close() {
	s.once.Do(func() {
		s.cancel()
		for _, socket := range s.bound {
			_ = socket.Close() // Nothing is buffered.
			s.ns.awaitFree(socket.network, int32(socket.port))
		}
	})
}

func (s *Server) listen(port uint16) error {
	address := fmt.Sprint(":", port)
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(s.ctx, "tcp", address)
	if err != nil {
		return err
	}
	s.bound = append(s.bound, boundSocket{listener, "tcp", port})
	go s.accept(listener)

	config.Control = replyFromAnyAddress
	packets, err := config.ListenPacket(s.ctx, "udp", address)
	if err != nil {
		return err
	}
	s.bound = append(s.bound, boundSocket{packets, "udp", port})
	go s.answerDatagrams(packets.(*net.UDPConn), port)
	return nil
}

// replyFromAnyAddress lets a wildcard UDP socket learn which address was asked,
// and answer from it.
func replyFromAnyAddress(_, _ string, conn syscall.RawConn) error {
	var err error
	controlErr := conn.Control(func(fd uintptr) {
		err = errors.Join(
			unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1),
			unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1),
		)
	})
	return errors.Join(controlErr, err)
}

func (s *Server) answer(source, own netip.AddrPort) []byte {
	return fmt.Appendln(nil, s.ns.Name, source.Addr().Unmap(), netip.AddrPortFrom(own.Addr().Unmap(), own.Port()))
}

func (s *Server) accept(listener net.Listener) {
	for s.ctx.Err() == nil {
		if conn, err := listener.Accept(); err == nil {
			go s.answerStream(conn)
		}
	}
}

func (s *Server) answerStream(conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(s.ctx, func() { conn.Close() })()
	answer := s.answer(conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort())
	idle := time.Duration(s.probeAfter.Load())
	for question := make([]byte, 1); ; idle *= 2 {
		if _, err := conn.Write(answer); err != nil {
			return
		}
		if idle > 0 {
			_ = conn.SetReadDeadline(time.Now().Add(idle)) // On a closed connection the read fails too.
		}
		if _, err := conn.Read(question); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}

func (s *Server) answerDatagrams(conn *net.UDPConn, port uint16) {
	question, control := make([]byte, 64), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for s.ctx.Err() == nil {
		_, n, _, source, err := conn.ReadMsgUDPAddrPort(question, control)
		if err != nil || n == 0 {
			continue
		}
		own := [16]byte(control[unix.CmsgLen(0):])
		answer := s.answer(source, netip.AddrPortFrom(netip.AddrFrom16(own), port))
		// A reply that cannot be sent shows up as a loss at the client.
		_, _, _ = conn.WriteMsgUDPAddrPort(answer, unix.PktInfo6(&unix.Inet6Pktinfo{Addr: own}), source)
	}
}
