package tap

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// The flags of TCP.
const (
	FIN = 1 << 0
	SYN = 1 << 1
	RST = 1 << 2
	ACK = 1 << 4
)

// IPv6HeaderSize leaves out extension headers, which are not followed.
const IPv6HeaderSize = 40

const (
	ipv4HeaderSize = 20
	icmpHeaderSize = 8
	// quotedSize is how much of a payload an ICMP error must quote.
	quotedSize = 8
)

// Flow is one direction of a connection.
type Flow struct {
	Protocol uint8
	From, To netip.AddrPort
}

// Reverse returns the other direction.
func (f Flow) Reverse() Flow { return Flow{f.Protocol, f.To, f.From} }

// Packet is the start of an IP packet. Its ports mean nothing in a protocol that has none.
type Packet struct {
	Flow
	// Seq, Ack, Flags and Data, the number of bytes after the headers, are set for TCP, as far as it was captured.
	Seq, Ack uint32
	Flags    uint8
	Data     int
	// Outgoing is set if a tap saw it leave the node.
	Outgoing bool

	payload []byte
}

// Parse fails for what is no IP packet, has under 8 bytes of payload, or is a later fragment.
func Parse(b []byte) (p Packet, ok bool) {
	const fragmentOffset = 0x1fff
	var from, to netip.Addr
	var size int // of the whole payload
	switch {
	case len(b) >= ipv4HeaderSize && b[0]>>4 == 4 && binary.BigEndian.Uint16(b[6:])&fragmentOffset == 0:
		header := 4 * int(b[0]&0xf)
		from, to = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		p.Protocol, p.payload, size = b[9], b[min(len(b), header):], int(binary.BigEndian.Uint16(b[2:]))-header
	case len(b) >= IPv6HeaderSize && b[0]>>4 == 6:
		from, to = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
		p.Protocol, p.payload, size = b[6], b[IPv6HeaderSize:], int(binary.BigEndian.Uint16(b[4:]))
	}
	if len(p.payload) < quotedSize {
		return Packet{}, false
	}
	p.From = netip.AddrPortFrom(from, binary.BigEndian.Uint16(p.payload))
	p.To = netip.AddrPortFrom(to, binary.BigEndian.Uint16(p.payload[2:]))
	if p.Protocol == unix.IPPROTO_TCP {
		p.Seq = binary.BigEndian.Uint32(p.payload[4:])
		if len(p.payload) >= 14 {
			p.Ack, p.Flags = binary.BigEndian.Uint32(p.payload[8:]), p.payload[13]
			p.Data = max(0, size-4*int(p.payload[12]>>4))
		}
	}
	return p, true
}

// Connects reports whether the packet is the first of a TCP handshake.
func (p Packet) Connects() bool { return p.Flags&(SYN|ACK) == SYN }

// Unreachable returns the packet that an ICMP error says cannot be delivered.
// One that is only too large does not count.
func (p Packet) Unreachable() (quoted Packet, ok bool) {
	const unreachable4, needsFragments, unreachable6 = 3, 4, 1
	kind, code := p.payload[0], p.payload[1]
	if p.Protocol == unix.IPPROTO_ICMP && kind == unreachable4 && code != needsFragments ||
		p.Protocol == unix.IPPROTO_ICMPV6 && kind == unreachable6 {
		return Parse(p.payload[icmpHeaderSize:])
	}
	return Packet{}, false
}

// Refusal returns the connection that the packet refuses. For TCP, attempt is the
// sequence number of the SYN, which tells one connect from the next on the same ports.
func (p Packet) Refusal() (refused Flow, attempt uint32, ok bool) {
	if p.Flags&(RST|ACK) == RST|ACK && p.Seq == 0 {
		return p.Reverse(), p.Ack - 1, true
	}
	quoted, ok := p.Unreachable()
	return quoted.Flow, quoted.Seq, ok
}
