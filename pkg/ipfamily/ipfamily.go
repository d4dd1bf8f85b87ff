// Package ipfamily names the two IP families. Each has its own rules, sockets
// and conntrack entries.
package ipfamily

import "net/netip"

// Family is an IP family, spelled as in the Kubernetes API.
type Family string

// The families.
const (
	IPv4 Family = "IPv4"
	IPv6 Family = "IPv6"
)

// All returns both families, IPv4 first.
func All() []Family { return []Family{IPv4, IPv6} }

// Of returns the family of an address. The zero address counts as IPv4.
func Of(addr netip.Addr) Family {
	if addr.Is6() {
		return IPv6
	}
	return IPv4
}

// Unspecified returns the family's wildcard address: 0.0.0.0 or ::.
func (f Family) Unspecified() netip.Addr {
	if f == IPv6 {
		return netip.IPv6Unspecified()
	}
	return netip.IPv4Unspecified()
}
