package ruleset

import (
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Address is a constant.
func (ip IP) Address(addr netip.Addr) Value {
	return Value{Text: addr.String(), kind: ip.Destination.kind, load: func(register uint32) []expr.Any {
		return []expr.Any{&expr.Immediate{Register: register, Data: addr.AsSlice()}}
	}}
}

// Masked keeps some bits of an address.
func Masked(addr Value, mask netip.Addr) Value {
	return Value{Text: addr.Text + " & " + mask.String(), kind: addr.kind, load: func(register uint32) []expr.Any {
		return append(addr.load(register), and(register, mask.AsSlice()))
	}}
}

// WithBits sets some bits of an address. That must not be a Masked one: nft
// lists the two operations together in a form that it cannot load.
func WithBits(addr Value, bits netip.Addr) Value {
	return Value{Text: addr.Text + " | " + bits.String(), kind: addr.kind, load: func(register uint32) []expr.Any {
		or := and(register, bits.AsSlice())
		for i, b := range or.Mask {
			or.Mask[i], or.Xor[i] = ^b, b
		}
		return append(addr.load(register), or)
	}}
}

// Equals compares an address with a constant.
func Equals(addr Value, op Op, constant netip.Addr) Rule {
	operator := string(op)
	if op == Is {
		operator = "== "
	}
	text := addr.Text + " " + operator + constant.String()
	return Rule{text, append(addr.load(first), op.compare(constant.AsSlice()))}
}

// Readdress overwrites this one packet's destination.
func (ip IP) Readdress(to Value) Rule { return ip.readdress(to.Text, to.load(first)) }

// ReaddressBy is Readdress with the address that a map has for the key.
func (ip IP) ReaddressBy(key Tuple, set *Set) Rule {
	return ip.readdress(key.String()+" map @"+set.Name, lookUp(key, set, first))
}

func (ip IP) readdress(text string, load []expr.Any) Rule {
	return Rule{ip.Destination.Text + " set " + text, append(load, &expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: first,
		Base: expr.PayloadBaseNetworkHeader, Offset: ip.destinationOffset, Len: ip.Destination.kind.Bytes,
		CsumType: ip.checksum, CsumOffset: ip.checksumOffset, CsumFlags: unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR,
	})}
}
