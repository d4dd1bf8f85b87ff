package probe

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Handshake connects to the endpoint in a way that its server never sees.
//
// A TLS server logs every connection that it accepts and that ends without a
// TLS handshake, whether by FIN or by RST. So the connection must not reach
// accept: TCP_DEFER_ACCEPT makes a client hold back its final ACK for 200 ms,
// and closing with zero linger sends a RST in its place. Only if this process
// stalls for those 200 ms does the server get a connection.
func Handshake(ctx context.Context, endpoint netip.AddrPort) error {
	dialer := net.Dialer{KeepAlive: -1, Control: withholdACK}
	conn, err := dialer.DialContext(ctx, "tcp", endpoint.String())
	if err == nil {
		_ = conn.Close() // The endpoint has answered, whatever happens now.
	}
	return err
}

func withholdACK(_, _ string, conn syscall.RawConn) error {
	var err error
	controlErr := conn.Control(func(fd uintptr) {
		err = errors.Join(
			unix.SetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_DEFER_ACCEPT, 1),
			unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		)
	})
	return errors.Join(controlErr, err)
}

// verdicts are the errors that a Service's clients would meet as well. Any other
// (no descriptor, no local address, no memory) says nothing of the endpoint.
var verdicts = []error{
	context.DeadlineExceeded, os.ErrDeadlineExceeded, unix.ETIMEDOUT,
	unix.ECONNREFUSED, unix.ECONNRESET, unix.EHOSTUNREACH, unix.EHOSTDOWN, unix.ENETUNREACH,
}

// Unanswered reports whether an error of Handshake speaks against the endpoint.
func Unanswered(err error) bool {
	return slices.ContainsFunc(verdicts, func(verdict error) bool { return errors.Is(err, verdict) })
}
