package top

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/socket"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// A connection that a rule rejects never enters the conntrack table, and a rule's
// counter starts again whenever its chain is written. What lasts on every data
// plane is the answer itself, so refusals are read off the wire.

const (
	resetFlags       = 0x14   // RST and ACK; with sequence number 0, the answer to a SYN
	portUnreachable4 = 0x0303 // ICMP type and code
	portUnreachable6 = 0x0104
	ipv6HeaderSize   = 40
	icmpHeaderSize   = 8
	snapLength       = 160
)

// refusalFilter keeps, in the kernel, all but the refusals that leave this node
// from the socket. A packet begins with its IP header.
var refusalFilter = []bpf.Instruction{
	/* 0 */ bpf.LoadExtension{Num: bpf.ExtType},
	/* 1 */ bpf.JumpIf{Val: unix.PACKET_OUTGOING, SkipFalse: 20},
	/* 2 */ bpf.LoadExtension{Num: bpf.ExtProto},
	/* 3 */ bpf.JumpIf{Val: unix.ETH_P_IP, SkipFalse: 3},
	/* 4 */ bpf.LoadMemShift{Off: 0}, // X is where the IP header ends, and A the protocol.
	/* 5 */ bpf.LoadAbsolute{Off: 9, Size: 1},
	/* 6 */ bpf.Jump{Skip: 3},
	/* 7 */ bpf.JumpIf{Val: unix.ETH_P_IPV6, SkipFalse: 14},
	/* 8 */ bpf.LoadConstant{Dst: bpf.RegX, Val: ipv6HeaderSize},
	/* 9 */ bpf.LoadAbsolute{Off: 6, Size: 1},
	/* 10 */ bpf.JumpIf{Val: unix.IPPROTO_TCP, SkipFalse: 4},
	/* 11 */ bpf.LoadIndirect{Off: 13, Size: 1},
	/* 12 */ bpf.JumpIf{Val: resetFlags, SkipFalse: 9},
	/* 13 */ bpf.LoadIndirect{Off: 4, Size: 4},
	/* 14 */ bpf.JumpIf{Val: 0, SkipTrue: 6, SkipFalse: 7},
	/* 15 */ bpf.JumpIf{Val: unix.IPPROTO_ICMP, SkipFalse: 2},
	/* 16 */ bpf.LoadIndirect{Off: 0, Size: 2},
	/* 17 */ bpf.JumpIf{Val: portUnreachable4, SkipTrue: 3, SkipFalse: 4},
	/* 18 */ bpf.JumpIf{Val: unix.IPPROTO_ICMPV6, SkipFalse: 3},
	/* 19 */ bpf.LoadIndirect{Off: 0, Size: 2},
	/* 20 */ bpf.JumpIf{Val: portUnreachable6, SkipFalse: 1},
	/* 21 */ bpf.RetConstant{Val: snapLength},
	/* 22 */ bpf.RetConstant{Val: 0},
}

// openTap returns a socket that gets the refusals on every interface.
func openTap() (*socket.Conn, error) {
	const bufferSize = 4 << 20
	program, err := bpf.Assemble(refusalFilter)
	if err != nil {
		return nil, err
	}
	tap, err := socket.Socket(unix.AF_PACKET, unix.SOCK_DGRAM, 0, "refusals", nil)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket, which takes CAP_NET_RAW: %w", err)
	}
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	err = errors.Join(tap.SetBPF(program), tap.SetReadBuffer(bufferSize),
		tap.Bind(&unix.SockaddrLinklayer{Protocol: everyProtocol}))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up a packet socket: %w", err), tap.Close())
	}
	return tap, nil
}

// tapDropped reports whether the socket has overflowed since the last call.
func tapDropped(tap *socket.Conn) bool {
	stats, err := tap.GetsockoptTpacketStats(unix.SOL_PACKET, unix.PACKET_STATISTICS)
	return err == nil && stats.Drops > 0
}

// packet is the start of an IP packet whose payload has at least 8 bytes.
type packet struct {
	protocol uint8
	from, to netip.Addr
	payload  []byte
}

func parsePacket(b []byte) (p packet, ok bool) {
	switch {
	case len(b) >= 20 && b[0]>>4 == 4:
		p = packet{b[9], netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:])),
			b[min(len(b), 4*int(b[0]&0xf)):]}
	case len(b) >= ipv6HeaderSize && b[0]>>4 == 6:
		p = packet{b[6], netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:])), b[ipv6HeaderSize:]}
	}
	return p, len(p.payload) >= 8
}

func (p packet) ends() (from, to netip.AddrPort) {
	return netip.AddrPortFrom(p.from, binary.BigEndian.Uint16(p.payload)),
		netip.AddrPortFrom(p.to, binary.BigEndian.Uint16(p.payload[2:]))
}

// parseRefusal returns the connection that a packet refuses. For TCP, attempt
// tells one connect from the next on the same ports.
func parseRefusal(b []byte) (c connection, attempt uint32, ok bool) {
	p, ok := parsePacket(b)
	if ok && p.protocol == unix.IPPROTO_TCP && len(p.payload) >= 12 {
		from, to := p.ends()
		return connection{p.protocol, to, from}, binary.BigEndian.Uint32(p.payload[8:]), true
	}
	if ok { // ICMP quotes the packet that it refuses.
		p, ok = parsePacket(p.payload[icmpHeaderSize:])
	}
	if !ok {
		return c, 0, false
	}
	if p.protocol == unix.IPPROTO_TCP {
		attempt = binary.BigEndian.Uint32(p.payload[4:])
	}
	from, to := p.ends()
	return connection{p.protocol, from, to}, attempt, true
}
