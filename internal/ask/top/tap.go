package top

import (
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/tap"
)

// A connection that a rule rejects or drops never enters the conntrack table, and a rule's
// counter starts again whenever its chain is written. What lasts on every data plane
// is the packets themselves, so refusals and first packets are read off the wire.

const (
	portUnreachable4 = 0x0303 // ICMP type and code
	portUnreachable6 = 0x0104
)

// tapFilter accepts the refusals that leave this node, and with connects the SYNs that arrive.
func tapFilter(connects bool) []bpf.Instruction {
	var ofConnect bpf.RetConstant
	if connects {
		ofConnect.Val = tap.SnapLength
	}
	return []bpf.Instruction{
		/* 0 */ bpf.LoadExtension{Num: bpf.ExtProto},
		/* 1 */ bpf.JumpIf{Val: unix.ETH_P_IP, SkipFalse: 3},
		/* 2 */ bpf.LoadMemShift{Off: 0}, // X is where the IP header ends, and A the protocol.
		/* 3 */ bpf.LoadAbsolute{Off: 9, Size: 1},
		/* 4 */ bpf.Jump{Skip: 3},
		/* 5 */ bpf.JumpIf{Val: unix.ETH_P_IPV6, SkipFalse: 20},
		/* 6 */ bpf.LoadConstant{Dst: bpf.RegX, Val: tap.IPv6HeaderSize},
		/* 7 */ bpf.LoadAbsolute{Off: 6, Size: 1},
		/* 8 */ bpf.JumpIf{Val: unix.IPPROTO_TCP, SkipFalse: 8},
		/* 9 */ bpf.LoadIndirect{Off: 13, Size: 1},
		/* 10 */ bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: tap.SYN | tap.RST | tap.ACK},
		/* 11 */ bpf.JumpIf{Val: tap.SYN, SkipFalse: 2},
		/* 12 */ bpf.LoadExtension{Num: bpf.ExtType},
		/* 13 */ bpf.JumpIf{Val: unix.PACKET_OUTGOING, SkipTrue: 12, SkipFalse: 13},
		/* 14 */ bpf.JumpIf{Val: tap.RST | tap.ACK, SkipFalse: 11},
		/* 15 */ bpf.LoadIndirect{Off: 4, Size: 4}, // The answer to a SYN has the sequence number 0.
		/* 16 */ bpf.JumpIf{Val: 0, SkipTrue: 6, SkipFalse: 9},
		/* 17 */ bpf.JumpIf{Val: unix.IPPROTO_ICMP, SkipFalse: 2},
		/* 18 */ bpf.LoadIndirect{Off: 0, Size: 2},
		/* 19 */ bpf.JumpIf{Val: portUnreachable4, SkipTrue: 3, SkipFalse: 6},
		/* 20 */ bpf.JumpIf{Val: unix.IPPROTO_ICMPV6, SkipFalse: 5},
		/* 21 */ bpf.LoadIndirect{Off: 0, Size: 2},
		/* 22 */ bpf.JumpIf{Val: portUnreachable6, SkipFalse: 3},
		/* 23 */ bpf.LoadExtension{Num: bpf.ExtType},
		/* 24 */ bpf.JumpIf{Val: unix.PACKET_OUTGOING, SkipFalse: 1},
		/* 25 */ bpf.RetConstant{Val: tap.SnapLength},
		/* 26 */ bpf.RetConstant{},
		/* 27 */ ofConnect,
	}
}
