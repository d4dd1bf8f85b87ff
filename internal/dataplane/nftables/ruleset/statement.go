package ruleset

import (
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Op compares. It reads as it is written in a rule.
type Op string

// The comparisons.
const (
	Is    Op = ""
	IsNot Op = "!= "
)

func (op Op) compare(data []byte) *expr.Cmp {
	if op == IsNot {
		return &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: data}
	}
	return &expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: data}
}

func statement(text string, exprs ...expr.Any) Rule { return Rule{text, exprs} }

func native(n uint32) []byte { return Bytes{}.Number(n) }

// The statements that take no argument.
var (
	Return     = statement("return", &expr.Verdict{Kind: expr.VerdictReturn})
	Drop       = statement("drop", &expr.Verdict{Kind: expr.VerdictDrop})
	Masquerade = statement("masquerade fully-random", &expr.Masq{FullyRandom: true})
	ResetTCP   = Join(OfProtocol(unix.IPPROTO_TCP),
		statement("reject with tcp reset", &expr.Reject{Type: unix.NFT_REJECT_TCP_RST}))

	New        = conntrack("ct state new", expr.CtKeySTATE, expr.CtStateBitNEW, IsNot)
	Unanswered = conntrack("ct state & (established | related) == 0", expr.CtKeySTATE,
		expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED, Is)
	Translated = conntrack("ct status dnat", expr.CtKeySTATUS, statusDNAT, IsNot)
	Confirmed  = conntrack("ct status confirmed", expr.CtKeySTATUS, statusConfirmed, IsNot)
	Unchanged  = conntrack("ct status & dnat == 0", expr.CtKeySTATUS, statusDNAT, Is)

	FromNode = local("saddr", &expr.Fib{Register: first, FlagSADDR: true, ResultADDRTYPE: true})
	ToNode   = local("daddr", &expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true})
	// Leaving matches a packet that does not stay on the node.
	Leaving = onInterface("oifname", expr.MetaKeyOIFNAME, IsNot, "lo")
)

const (
	statusConfirmed = 1 << 3 // IPS_CONFIRMED
	statusDNAT      = 1 << 5 // IPS_DST_NAT
)

func conntrack(text string, key expr.CtKey, bits uint32, zero Op) Rule {
	return statement(text, &expr.Ct{Key: key, Register: first}, and(first, native(bits)), zero.compare(native(0)))
}

func local(which string, fib *expr.Fib) Rule {
	return statement("fib "+which+" type local", fib, Is.compare(native(unix.RTN_LOCAL)))
}

// OfProtocol matches an IP protocol number.
func OfProtocol(number uint8) Rule {
	return Rule{fmt.Sprint(Protocol.Text, " ", number), append(Protocol.load(first), Is.compare([]byte{number}))}
}

// ArrivedOn matches an interface by its name, or by a prefix followed by "+".
func ArrivedOn(op Op, name string) Rule { return onInterface("iifname", expr.MetaKeyIIFNAME, op, name) }

func onInterface(word string, key expr.MetaKey, op Op, name string) Rule {
	data := make([]byte, unix.IFNAMSIZ)
	copy(data, name)
	if prefix, wild := strings.CutSuffix(name, "+"); wild {
		name, data = prefix+"*", data[:min(len(prefix), len(data))]
	}
	return statement(fmt.Sprintf("%s %s%q", word, op, name), &expr.Meta{Key: key, Register: first}, op.compare(data))
}

// Within matches an address against a prefix.
func Within(addr Value, op Op, prefix netip.Prefix) Rule {
	prefix = prefix.Masked()
	mask := and(first, net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen()))
	return Rule{
		fmt.Sprint(addr.Text, " ", string(op), prefix.String()),
		append(addr.load(first), mask, op.compare(prefix.Addr().AsSlice())),
	}
}

// In matches the members of a set.
func In(key Tuple, op Op, set *Set) Rule {
	lookup := &expr.Lookup{SourceRegister: first, SetName: set.Name, Invert: op == IsNot}
	return Rule{key.String() + " " + string(op) + "@" + set.Name, append(key.load(), lookup)}
}

// lookUp ends the rule if the map lacks the key.
func lookUp(key Tuple, set *Set, into uint32) []expr.Any {
	lookup := &expr.Lookup{SourceRegister: first, SetName: set.Name, DestRegister: into, IsDestRegSet: true}
	return append(key.load(), lookup)
}

// Dispatch follows the verdict that a map has for the packet.
func Dispatch(set *Set) Rule {
	return Rule{set.Key.String() + " vmap @" + set.Name, lookUp(set.Key, set, unix.NFT_REG_VERDICT)}
}

// Jump calls a chain.
func Jump(chain string) Rule {
	return statement("jump "+chain, &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
}

// Goto goes on in a chain, and does not come back.
func Goto(chain string) Rule {
	return statement("goto "+chain, &expr.Verdict{Kind: expr.VerdictGoto, Chain: chain})
}

var loadMark = &expr.Meta{Key: expr.MetaKeyMARK, Register: first}

// Unmarked matches packets that lack a bit of the mark.
func Unmarked(bit uint32) Rule {
	return statement(fmt.Sprintf("meta mark & %#x == 0", bit), loadMark, and(first, native(bit)), Is.compare(native(0)))
}

// Mark sets a bit of the mark.
func Mark(bit uint32) Rule { return changeMark("|", ^bit, bit) }

// FlipMark inverts a bit of the mark.
func FlipMark(bit uint32) Rule { return changeMark("^", ^uint32(0), bit) }

func changeMark(operator string, keep, bit uint32) Rule {
	change := and(first, native(keep))
	change.Xor = native(bit)
	return statement(fmt.Sprintf("meta mark set meta mark %s %#x", operator, bit),
		loadMark, change, &expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true})
}

// Reject answers that the port is unreachable.
func (ip IP) Reject() Rule {
	return statement("reject", &expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: ip.portUnreachable})
}

// DNAT sends the connection to the address and port that a map has for the key.
func (ip IP) DNAT(key Tuple, set *Set) Rule {
	nat := &expr.NAT{
		Type: expr.NATTypeDestNAT, Family: ip.protocol, RegAddrMin: first,
		RegProtoMin: first + ip.Destination.registers(),
	}
	return Rule{"dnat " + ip.Word + " to " + key.String() + " map @" + set.Name, append(lookUp(key, set, first), nat)}
}
