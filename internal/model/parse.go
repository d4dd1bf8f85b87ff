package model

import (
	"net/netip"
	"slices"
	"strings"
	"unique"

	"k8s.io/apimachinery/pkg/util/sets"
	netutils "k8s.io/utils/net"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a Service can have.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// ParseProtocol accepts either case, takes "" for TCP as the API does, and
// returns 0 for anything else.
func ParseProtocol(s string) Protocol {
	switch s {
	case "", "TCP", "tcp":
		return TCP
	case "UDP", "udp":
		return UDP
	case "SCTP", "sctp":
		return SCTP
	}
	return 0
}

// String returns the name as iptables spells it.
func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return "unknown"
}

// ParseAddr reads an address as Kubernetes does: leading zeros are decimal and
// an IPv4-mapped address is IPv4. It refuses zones and the unspecified address.
func ParseAddr(s string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(s)
	if err != nil {
		addr, _ = netip.AddrFromSlice(netutils.ParseIPSloppy(s))
	}
	if addr.Zone() != "" {
		return netip.Addr{}, false
	}
	addr = addr.Unmap()
	return addr, addr.IsValid() && !addr.IsUnspecified()
}

// ParsePrefix reads a CIDR as leniently as ParseAddr, and masks its host bits.
func ParsePrefix(s string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(s))
	if err != nil {
		return netip.Prefix{}, false
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	ones, size := network.Mask.Size()
	addr = addr.Unmap()
	prefix := netip.PrefixFrom(addr, ones-(size-addr.BitLen()))
	return prefix, prefix.IsValid()
}

func parseAddrs(texts []string) []netip.Addr { return parseAll(texts, ParseAddr) }

func parsePrefixes(texts []string) []netip.Prefix { return parseAll(texts, ParsePrefix) }

// parseAll keeps the order and skips what is repeated or does not parse.
func parseAll[T comparable](texts []string, parse func(string) (T, bool)) []T {
	var values []T
	for _, text := range texts {
		if v, ok := parse(text); ok {
			values = append(values, v)
		}
	}
	return distinct(values)
}

// distinct removes repeated values in place, and keeps the order.
func distinct[T comparable](values []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(values, func(v T) bool {
		repeated := seen[v]
		seen[v] = true
		return repeated
	})
}

// Without returns the addresses of a that are not in b.
func Without(a, b []netip.Addr) []netip.Addr {
	if len(a) == 0 || len(b) == 0 {
		return a
	}
	unwanted := sets.New(b...)
	return filter(a, func(addr netip.Addr) bool { return !unwanted.Has(addr) })
}

// portNumber returns 0 for a number that is no port.
func portNumber(n int32) uint16 {
	if n < 1 || n > 65535 {
		return 0
	}
	return uint16(n)
}

// intern shares the few strings that thousands of objects repeat.
func intern(s string) string { return unique.Make(s).Value() }

// AddrsOf returns the addresses of one family.
func AddrsOf(addrs []netip.Addr, family ipfamily.Family) []netip.Addr {
	return filter(addrs, func(a netip.Addr) bool { return ipfamily.Of(a) == family })
}

// PrefixesOf returns the prefixes of one family.
func PrefixesOf(prefixes []netip.Prefix, family ipfamily.Family) []netip.Prefix {
	return filter(prefixes, func(p netip.Prefix) bool { return ipfamily.Of(p.Addr()) == family })
}

// Covers reports whether one of the prefixes contains addr.
func Covers(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// filter returns in itself when it keeps everything: values are immutable.
func filter[T any](in []T, keep func(T) bool) []T {
	first := slices.IndexFunc(in, func(v T) bool { return !keep(v) })
	if first < 0 {
		return in
	}
	out := slices.Clone(in[:first:first])
	for _, v := range in[first+1:] {
		if keep(v) {
			out = append(out, v)
		}
	}
	return out
}
