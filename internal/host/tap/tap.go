// Package tap reads copies of the packets on all of the node's interfaces. It
// changes nothing, and costs nothing once its socket is closed.
package tap

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mdlayher/socket"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// SnapLength is enough for the headers of a packet, and of the one that an ICMP error quotes.
const SnapLength = 160

// Tap is a packet socket. A packet that crosses a bridge shows on it twice.
type Tap struct {
	conn   *socket.Conn
	buffer [SnapLength]byte
}

// Open taps the packets that a filter accepts. For the filter a packet begins with its IP header.
func Open(filter []bpf.Instruction) (*Tap, error) {
	const bufferSize = 4 << 20
	program, err := bpf.Assemble(filter)
	if err != nil {
		return nil, err
	}
	conn, err := socket.Socket(unix.AF_PACKET, unix.SOCK_DGRAM, 0, "tap", nil)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket, which takes CAP_NET_RAW: %w", err)
	}
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	err = errors.Join(conn.SetBPF(program), conn.SetReadBuffer(bufferSize),
		conn.Bind(&unix.SockaddrLinklayer{Protocol: everyProtocol}))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up a packet socket: %w", err), conn.Close())
	}
	return &Tap{conn: conn}, nil
}

// Close ends a Read that waits.
func (t *Tap) Close() error { return t.conn.Close() }

// Read waits for a packet, which is valid until the next call.
func (t *Tap) Read() (Packet, error) {
	for {
		n, from, err := t.conn.Recvfrom(context.Background(), t.buffer[:], 0)
		if err != nil {
			return Packet{}, err
		}
		if p, ok := Parse(t.buffer[:n]); ok {
			link, _ := from.(*unix.SockaddrLinklayer)
			p.Outgoing = link != nil && link.Pkttype == unix.PACKET_OUTGOING
			return p, nil
		}
	}
}

// Overflowed reports whether packets were missed since the last call.
func (t *Tap) Overflowed() bool {
	stats, err := t.conn.GetsockoptTpacketStats(unix.SOL_PACKET, unix.PACKET_STATISTICS)
	return err == nil && stats.Drops > 0
}
