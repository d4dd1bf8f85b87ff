package rules

import (
	"net/netip"
	"strconv"

	"github.com/sluice/sluice/internal/plan"
)

// key is a frontend as a string of 4-bit digits: those of its address if it has
// one, one for its protocol, and four for its port. Any prefix of a key is thus
// a range that one iptables rule can match.
type key string

const (
	digitBits  = 4
	portDigits = 4
)

func keyOf(f plan.Frontend) key {
	var digits []byte
	for _, b := range f.Addr.AsSlice() {
		digits = append(digits, b>>digitBits, b&0xf)
	}
	digits = append(digits, byte(f.Protocol))
	for i := portDigits - 1; i >= 0; i-- {
		digits = append(digits, byte(f.Port>>(i*digitBits))&0xf)
	}
	return key(digits)
}

// leafMatch returns the matches for exactly one frontend.
func leafMatch(f plan.Frontend) string {
	return Lacks{}.rangeMatch(f, f.Addr.BitLen()/digitBits+1+portDigits)
}

// rangeMatch returns the matches for all keys that share their first digits with f's.
func (l Lacks) rangeMatch(f plan.Frontend, digits int) string {
	match := ""
	if length := min(digits*digitBits, f.Addr.BitLen()); length > 0 {
		match = "-d " + netip.PrefixFrom(f.Addr, length).Masked().String() + " "
	}
	digits -= f.Addr.BitLen() / digitBits
	if digits <= 0 {
		return match
	}
	match += "-p " + f.Protocol.String() + " "
	switch free := 1<<((portDigits+1-digits)*digitBits) - 1; {
	case free == 0:
		return match + "-m " + f.Protocol.String() + " --dport " + strconv.Itoa(int(f.Port)) + " "
	case digits == 1 || l.Multiport: // A wider match only costs time: the leaves are exact.
		return match
	default:
		// Not --dport: nft stores that range as a native expression, for which
		// iptables 1.8.7 refuses to list the whole table.
		return match + "-m multiport --dports " + strconv.Itoa(int(f.Port)&^free) + ":" +
			strconv.Itoa(int(f.Port)|free) + " "
	}
}

// commonDigits returns the length of the prefix that two keys share.
func commonDigits(a, b key) int {
	n := 0
	for n < len(a) && a[n] == b[n] {
		n++
	}
	return n
}
