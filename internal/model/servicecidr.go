package model

import "net/netip"

// serviceCIDR is a ServiceCIDR object: ranges from which ClusterIPs are given out.
type serviceCIDR struct{ prefixes []netip.Prefix }

// SetServiceCIDR adds or replaces a ServiceCIDR.
func (u *Update) SetServiceCIDR(name string, cidrs []string) {
	value := &serviceCIDR{}
	for _, text := range cidrs {
		if prefix, ok := ParsePrefix(text); ok {
			value.prefixes = append(value.prefixes, prefix)
		}
	}
	u.ranges = append(u.ranges, change[serviceCIDR]{name: Name{Name: name}, value: value})
}

// DeleteServiceCIDR removes a ServiceCIDR.
func (u *Update) DeleteServiceCIDR(name string) {
	u.ranges = append(u.ranges, change[serviceCIDR]{name: Name{Name: name}})
}

// ReplaceServiceCIDRs is ReplaceServices for ServiceCIDRs.
func (u *Update) ReplaceServiceCIDRs() { u.allRanges = true }

// ServiceCIDRs returns the ranges of ClusterIPs, in both families, less the addresses of API servers.
func (s Snapshot) ServiceCIDRs() (prefixes []netip.Prefix) {
	for _, object := range s.ranges.All() {
		for _, prefix := range object.prefixes {
			prefixes = append(prefixes, around(prefix, s.apiServers)...)
		}
	}
	return prefixes
}
