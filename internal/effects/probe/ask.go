package probe

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/report"
)

// Method is a way to ask an endpoint for a sign of life, such as Handshake.
type Method func(context.Context, netip.AddrPort) error

// Query asks a DNS server over UDP. The query has no question, so the server answers
// it by itself, with an error, and asks no other server.
func Query(ctx context.Context, endpoint netip.AddrPort) error {
	const headerSize = 12
	return exchange(ctx, endpoint, make([]byte, headerSize))
}

// EmptyDatagram shows whether a UDP port is closed. Few open ones answer it.
func EmptyDatagram(ctx context.Context, endpoint netip.AddrPort) error {
	return exchange(ctx, endpoint, nil)
}

func exchange(ctx context.Context, endpoint netip.AddrPort, datagram []byte) error {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(endpoint))
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })() // It fails only after Close.
	if _, err := conn.Write(datagram); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 1))
	return err
}

// Ask makes one attempt. Its result is NotDialled if that says nothing of the endpoint.
func (m Method) Ask(ctx context.Context, endpoint netip.AddrPort, timeout time.Duration) report.ProbeResult {
	// A process that wakes up late finds its time over, though the answer may be there.
	const late = 150 * time.Millisecond
	start := time.Now()
	attempt, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch err := m(attempt, endpoint); {
	case err == nil:
		return report.Answered
	case refused(err):
		return report.Refused
	case !Unanswered(err), ctx.Err() != nil, time.Since(start) > timeout+late:
		return report.NotDialled
	}
	return report.Silent
}

func refused(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ECONNRESET)
}
