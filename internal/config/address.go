package config

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"

	netutils "k8s.io/utils/net"

	"github.com/sluice/sluice/internal/model"
)

// parseAddr reads leading zeros as decimal, as Kubernetes does. Unlike a
// Service's address, one to listen on may be unspecified.
func parseAddr(text string) (netip.Addr, error) {
	address, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	if !ok {
		return netip.Addr{}, errors.New("must be an IP address")
	}
	return address.Unmap(), nil
}

// parsePrefix is as lenient as parseAddr, and clears the host bits.
func parsePrefix(text string) (netip.Prefix, error) {
	prefix, ok := model.ParsePrefix(text)
	if !ok {
		return netip.Prefix{}, errors.New("must be a CIDR such as 10.244.0.0/16 or fd00:10::/56")
	}
	return prefix, nil
}

// parseClusterCIDRs reads no CIDR, one, or one of each family.
func parseClusterCIDRs(text string) ([]netip.Prefix, error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	var prefixes []netip.Prefix
	for part := range strings.SplitSeq(text, ",") {
		prefix, err := parsePrefix(part)
		if err != nil {
			return nil, err
		}
		prefixes = append(prefixes, prefix)
	}
	if len(prefixes) > 2 || len(prefixes) == 2 && prefixes[0].Addr().Is4() == prefixes[1].Addr().Is4() {
		return nil, errors.New("must be one CIDR, or an IPv4 and an IPv6 one with a comma between")
	}
	return prefixes, nil
}

// canonicalNodePortAddress checks one entry of nodePortAddresses.
func canonicalNodePortAddress(text string) (string, error) {
	switch keyword := strings.TrimSpace(text); keyword {
	case "primary", "localhost", "all":
		return keyword, nil
	}
	prefix, err := parsePrefix(text)
	if err != nil {
		return "", errors.New("must be a CIDR such as 192.168.0.0/24, or primary, localhost or all")
	}
	return prefix.String(), nil
}

// canonicalListenAddress checks an IP:port pair. Empty text, which turns a
// server off, stays empty.
func canonicalListenAddress(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	host, portText, splitErr := net.SplitHostPort(text)
	address, addressErr := parseAddr(host)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if errors.Join(splitErr, addressErr, portErr) != nil || port == 0 {
		return "", errors.New("must be IP:port, such as 0.0.0.0:10256 or [::]:10256")
	}
	return netip.AddrPortFrom(address, uint16(port)).String(), nil
}

// withPort adds port to a bare IP address, and leaves any other text alone.
func withPort(address string, port int32) string {
	if _, err := parseAddr(address); err != nil {
		return address
	}
	return net.JoinHostPort(address, strconv.Itoa(int(port)))
}
