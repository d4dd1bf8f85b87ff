package model

import "net/netip"

// SetServiceCIDR adds or replaces a ServiceCIDR: ranges from which ClusterIPs are given out.
func (u *Update) SetServiceCIDR(name string, cidrs []string) {
	u.ranges.set("", name, new(parsePrefixes(cidrs)))
}

// DeleteServiceCIDR removes a ServiceCIDR.
func (u *Update) DeleteServiceCIDR(name string) { u.ranges.set("", name, nil) }

// ReplaceServiceCIDRs is ReplaceServices for ServiceCIDRs.
func (u *Update) ReplaceServiceCIDRs() { u.ranges.complete = true }

// ServiceCIDRs returns the ranges of ClusterIPs, in both families, less the addresses of API servers.
func (s Snapshot) ServiceCIDRs() (prefixes []netip.Prefix) {
	for _, object := range s.ranges.All() {
		for _, prefix := range *object {
			prefixes = append(prefixes, around(prefix, s.apiServers)...)
		}
	}
	return prefixes
}
