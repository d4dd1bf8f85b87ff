package ruleset

import (
	"fmt"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file has what rules need to follow a connection by conntrack's record of it.

// Direction is one of a connection's two. It reads as it is written in a rule.
type Direction string

// The directions.
const (
	Original Direction = "original"
	Reply    Direction = "reply"
)

func (d Direction) number() uint32 {
	if d == Reply {
		return 1
	}
	return 0
}

// Flows matches the packets that go in this Direction.
func (d Direction) Flows() Rule {
	return statement("ct direction "+string(d),
		&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}, Is.compare([]byte{byte(d.number())}))
}

func recorded(text string, kind nftables.SetDatatype, key expr.CtKey, d Direction) Value {
	return Value{text, kind, func(register uint32) []expr.Any {
		return []expr.Any{&expr.Ct{Key: key, Register: register, Direction: d.number()}}
	}, nil}
}

// Ends are the addresses and ports of a connection's packets in one Direction. For nft to
// load a port again, its rule must begin with OfProtocol.
type Ends struct{ Source, SourcePort, Destination, DestinationPort Value }

// Ends returns them for a Direction.
func (ip IP) Ends(d Direction) Ends {
	source, destination := expr.CtKey(unix.NFT_CT_SRC_IP), expr.CtKey(unix.NFT_CT_DST_IP)
	if ip.protocol == unix.NFPROTO_IPV6 {
		source, destination = unix.NFT_CT_SRC_IP6, unix.NFT_CT_DST_IP6
	}
	prefix := "ct " + string(d) + " "
	return Ends{
		recorded(prefix+ip.Word+" saddr", ip.Source.kind, source, d),
		recorded(prefix+"proto-src", nftables.TypeInetService, expr.CtKeyPROTOSRC, d),
		recorded(prefix+ip.Word+" daddr", ip.Source.kind, destination, d),
		recorded(prefix+"proto-dst", nftables.TypeInetService, expr.CtKeyPROTODST, d),
	}
}

// FlowProtocol is the protocol of the connection, also for an ICMP error about it.
var FlowProtocol = recorded("ct protocol", nftables.TypeInetProto, expr.CtKeyPROTOCOL, Original)

// OfFlowProtocol matches FlowProtocol.
func OfFlowProtocol(op Op, number uint8) Rule {
	return Rule{
		fmt.Sprint(FlowProtocol.Text, " ", string(op), number),
		append(FlowProtocol.load(first), op.compare([]byte{number})),
	}
}

const (
	statusSeenReply = 1 << 1 // IPS_SEEN_REPLY
	statusDying     = 1 << 9 // IPS_DYING
)

// More statements that take no argument.
var (
	Accept = statement("accept", &expr.Verdict{Kind: expr.VerdictAccept})
	// Replied and Unreplied say whether the connection has had any packet in reply.
	Replied   = conntrack("ct status seen-reply", expr.CtKeySTATUS, statusSeenReply, IsNot)
	Unreplied = conntrack("ct status & seen-reply == 0", expr.CtKeySTATUS, statusSeenReply, Is)
	// Dying matches the packet that makes conntrack forget its connection.
	Dying = conntrack("ct status dying", expr.CtKeySTATUS, statusDying, IsNot)
)

// The flags of a TCP segment.
const (
	SYN = 0x02
	RST = 0x04
	ACK = 0x10
)

func transport(offset, length uint32) *expr.Payload {
	return &expr.Payload{DestRegister: first, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

// Flags matches the TCP segments that have, of the flags in mask, just those in set.
func Flags(mask, set byte) Rule {
	const offset = 13
	return Join(OfProtocol(unix.IPPROTO_TCP), statement(fmt.Sprintf("tcp flags & %#x == %#x", mask, set),
		transport(offset, 1), and(first, []byte{mask}), Is.compare([]byte{set})))
}

// ICMP is the family's protocol for errors.
func (ip IP) ICMP() uint8 {
	if ip.protocol == unix.NFPROTO_IPV6 {
		return unix.IPPROTO_ICMPV6
	}
	return unix.IPPROTO_ICMP
}

// Unreachable returns matches for the ICMP errors that say so of a network, of a host and of a port.
func (ip IP) Unreachable() (network, host, port Rule) {
	word, kind, hostCode := "icmp", byte(3), byte(1)
	if ip.protocol == unix.NFPROTO_IPV6 {
		word, kind, hostCode = "icmpv6", 1, 3
	}
	match := func(code byte) Rule {
		return Join(OfProtocol(ip.ICMP()), statement(fmt.Sprintf("%s type %d %s code %d", word, kind, word, code),
			transport(0, 1), Is.compare([]byte{kind}), transport(1, 1), Is.compare([]byte{code})))
	}
	return match(0), match(hostCode), match(ip.portUnreachable)
}

// Note adds an entry to a set, unless it is there. It ends the rule if the set is full.
func Note(set *Set, timeout time.Duration) Rule {
	return dynamic("add", unix.NFT_DYNSET_OP_ADD, set, set.Key, timeout)
}

// Refresh is Note, but restarts the time-out of an entry that is there.
func Refresh(set *Set, timeout time.Duration) Rule { return renew(set, set.Key, timeout) }
