package lab

import "net/netip"

// Family is an IP family, spelled as the Kubernetes API spells it.
type Family string

// The IP families.
const (
	IPv4 Family = "IPv4"
	IPv6 Family = "IPv6"
)

// Families lists both IP families.
var Families = []Family{IPv4, IPv6}

// FamilyOf returns the family of addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// IPs holds one address of each family.
type IPs map[Family]netip.Addr

// ParseIPs files addresses under their families, and panics on a bad one.
func ParseIPs(addrs ...string) IPs {
	ips := IPs{}
	for _, text := range addrs {
		addr := netip.MustParseAddr(text)
		ips[FamilyOf(addr)] = addr
	}
	return ips
}

// Strings returns the addresses as text, IPv4 first.
func (ips IPs) Strings() []string {
	var out []string
	for _, family := range Families {
		if addr, ok := ips[family]; ok {
			out = append(out, addr.String())
		}
	}
	return out
}

// Port returns the address of one family with a port.
func (ips IPs) Port(family Family, port int32) netip.AddrPort {
	return netip.AddrPortFrom(ips[family], uint16(port))
}

// The address plan. Every Cluster uses the same one, as clusters share no link.
// Node i has 192.0.2.(10+i) and 2001:db8::(10+i), and its pods are in
// 10.244.i.0/24 and fd00:10:244:i::/64.
const (
	// ClusterCIDR covers all pods, in the form of --cluster-cidr.
	ClusterCIDR = "10.244.0.0/16,fd00:10:244::/48"
	// ServiceCIDR covers all cluster IPs.
	ServiceCIDR = "10.96.0.0/12,fd00:10:96::/108"
)

// APIAddress is where nodes reach the control plane.
var APIAddress = netip.MustParseAddr("198.18.0.1")

func hostPrefix(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen())
}

func everything(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, 0).Masked()
}
