package ruleset

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// first is the register in which every statement starts.
const first = unix.NFT_REG32_00

// number is the type under which the kernel keeps a drawn number: 32 bits in
// the host's order, which every nft can print. nft 0.9.8 aborts on the exact type.
var number = nftables.TypeMark

// Value is something that a rule reads of a packet, or computes.
type Value struct {
	Text string
	kind nftables.SetDatatype
	load func(register uint32) []expr.Any
	// example is set for the Values that sets are declared with.
	example example
}

func (v Value) registers() uint32 { return (v.kind.Bytes + 3) / 4 }

// Tuple is a concatenation of Values.
type Tuple []Value

// With returns a longer Tuple.
func (t Tuple) With(more ...Value) Tuple { return slices.Concat(t, more) }

// Type returns the kernel's type number and the size in bytes.
func (t Tuple) Type() (id, size uint32) {
	for _, v := range t {
		id, size = id<<nftables.SetConcatTypeBits|v.kind.GetNFTMagic(), size+4*v.registers()
	}
	if len(t) == 1 { // Only the fields of a concatenation are padded.
		size = t[0].kind.Bytes
	}
	return id, size
}

func (t Tuple) hasNumber() bool {
	return slices.ContainsFunc(t, func(v Value) bool { return v.kind == number })
}

func (t Tuple) join(describe func(Value) string) string {
	texts := make([]string, len(t))
	for i, v := range t {
		texts[i] = describe(v)
	}
	return strings.Join(texts, " . ")
}

func (t Tuple) String() string { return t.join(func(v Value) string { return v.Text }) }

// load fills the registers from first on.
func (t Tuple) load() (exprs []expr.Any) {
	next := uint32(first)
	for _, v := range t {
		exprs = append(exprs, v.load(next)...)
		next += v.registers()
	}
	return exprs
}

func payload(text string, kind nftables.SetDatatype, base expr.PayloadBase, offset uint32, e example) Value {
	return Value{text, kind, func(register uint32) []expr.Any {
		return []expr.Any{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: kind.Bytes}}
	}, e}
}

// The Values that both families share.
var (
	Protocol = Value{"meta l4proto", nftables.TypeInetProto, func(register uint32) []expr.Any {
		return []expr.Any{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register}}
	}, exampleOf(kindMeta, unix.NFT_META_L4PROTO)}
	Port = payload("th dport", nftables.TypeInetService, expr.PayloadBaseTransportHeader, 2,
		exampleOf(kindPayload, headerTransport, fieldPort))
)

// IP has what differs between the families.
type IP struct {
	// Word is "ip" or "ip6".
	Word                string
	Source, Destination Value
	// OriginalDestination is where the connection was sent, by conntrack's record.
	OriginalDestination Value

	protocol, destinationOffset uint32
	checksum                    expr.PayloadCsumType
	checksumOffset              uint32
	portUnreachable             uint8
}

// For returns a family's IP.
func For(family ipfamily.Family) IP {
	ip := IP{
		Word: "ip", protocol: unix.NFPROTO_IPV4, destinationOffset: 16, checksum: expr.CsumTypeInet, checksumOffset: 10,
		portUnreachable: 3,
	}
	kind, original := nftables.TypeIPAddr, expr.CtKey(unix.NFT_CT_DST_IP)
	destination := exampleOf(kindPayload, headerIPv4, fieldIPv4Destination)
	if family == ipfamily.IPv6 {
		destination = exampleOf(kindPayload, headerIPv6, fieldIPv6Destination)
		ip = IP{Word: "ip6", protocol: unix.NFPROTO_IPV6, destinationOffset: 24, portUnreachable: 4}
		kind, original = nftables.TypeIP6Addr, unix.NFT_CT_DST_IP6
	}
	const header = expr.PayloadBaseNetworkHeader
	ip.Source = payload(ip.Word+" saddr", kind, header, ip.destinationOffset-kind.Bytes, nil)
	ip.Destination = payload(ip.Word+" daddr", kind, header, ip.destinationOffset, destination)
	ip.OriginalDestination = Value{"ct original " + ip.Word + " daddr", kind, func(register uint32) []expr.Any {
		return []expr.Any{&expr.Ct{Key: original, Register: register}}
	}, nil}
	return ip
}

func and(register uint32, mask []byte) *expr.Bitwise {
	return &expr.Bitwise{
		SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask,
		Xor: make([]byte, len(mask)),
	}
}

func numgen(word string, kind, modulus, offset uint32) Value {
	return Value{fmt.Sprint("numgen ", word, " mod ", modulus, offsetText(offset)), number,
		func(register uint32) []expr.Any {
			return []expr.Any{&expr.Numgen{Register: register, Type: kind, Modulus: modulus, Offset: offset}}
		}, drawExample}
}

var drawExample = exampleOf(kindNumgen, unix.NFT_NG_RANDOM, 1, 0)

func offsetText(offset uint32) string {
	if offset == 0 {
		return ""
	}
	return fmt.Sprint(" offset ", offset)
}

// Random is one of the modulus numbers from offset on.
func Random(modulus, offset uint32) Value {
	return numgen("random", unix.NFT_NG_RANDOM, modulus, offset)
}

// InTurn is like Random, but counts. Each rule has a count of its own.
func InTurn(modulus, offset uint32) Value {
	return numgen("inc", unix.NFT_NG_INCREMENTAL, modulus, offset)
}

// Constant is n, spelled as a draw, since nft takes no literal in a look-up's key.
func Constant(n uint32) Value { return Random(1, n) }

// Hash is like Random, but follows from a Value and the seed, which must not be 0.
func Hash(of Value, seed, modulus, offset uint32) Value {
	text := fmt.Sprintf("jhash %s mod %d seed %#x%s", of.Text, modulus, seed, offsetText(offset))
	return Value{text, number, func(register uint32) []expr.Any {
		return append(of.load(register), &expr.Hash{
			SourceRegister: register, DestRegister: register, Length: of.kind.Bytes, Modulus: modulus, Seed: seed,
			Offset: offset,
		})
	}, nil}
}
