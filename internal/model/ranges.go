package model

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// sourcesIn says whether a Service's load balancer restricts sources in a family, and to which.
//
// Ranges restrict both families: a family without a range of its own admits nobody,
// unless the ranges admit the whole of the other. A range that does not parse
// admits nobody either.
func (s *Service) sourcesIn(family ipfamily.Family) (ranges []netip.Prefix, restricted bool) {
	ranges = PrefixesOf(s.SourceRanges, family)
	if !s.ListsSourceRanges || coverAll(ranges) || len(ranges) == 0 && coverAll(s.SourceRanges) {
		return nil, false
	}
	return ranges, true
}

// coverAll reports whether prefixes of one family hold each of its addresses.
func coverAll(prefixes []netip.Prefix) bool {
	if !slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Addr().IsUnspecified() }) {
		return false
	}
	next := ipfamily.Of(prefixes[0].Addr()).Unspecified() // the lowest address that none holds so far
	for _, p := range slices.SortedFunc(slices.Values(prefixes), netip.Prefix.Compare) {
		if p.Contains(next) {
			next = LastAddr(p).Next()
		}
	}
	return !next.IsValid()
}

// LastAddr returns the highest address of a prefix, and the zero address for the zero prefix.
func LastAddr(p netip.Prefix) netip.Addr {
	bytes := p.Addr().AsSlice()
	for bit := max(p.Bits(), 0); bit < 8*len(bytes); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

// Closed reports whether the load balancer's addresses in this family admit
// nobody, because none of the Service's source ranges is of this family.
func (r *Resolved) Closed() bool {
	return len(r.LoadBalancerIPs) > 0 && r.RestrictsSources && len(r.SourceRanges) == 0
}
