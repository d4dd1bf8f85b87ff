package ipvs

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// AllowedSources returns the frontends that kube-proxy restricts, with the
// sources that may connect to each.
func AllowedSources(family ipfamily.Family) (map[plan.Frontend][]netip.Prefix, error) {
	allowed := map[plan.Frontend][]netip.Prefix{}
	// The first set has the frontends, and the others add a source to each.
	for i, set := range []string{"LOAD-BALANCER-FW", "LOAD-BALANCER-SOURCE-CIDR", "LOAD-BALANCER-SOURCE-IP"} {
		replies, err := nfnetlink.Execute(setRequest(nl.IPSET_CMD_LIST, netlink.Dump, setName(family, set)))
		if unlessNoSet(err) != nil {
			return nil, fmt.Errorf("list the ipset %s: %w", setName(family, set), err)
		}
		for _, reply := range replies {
			for _, member := range nfnetlink.Attrs(nfnetlink.Attributes(reply)).Get(nl.IPSET_ATTR_ADT).All() {
				f, source := decodeSource(member)
				if _, restricted := allowed[f]; i == 0 {
					allowed[f] = nil
				} else if restricted {
					allowed[f] = append(allowed[f], source)
				}
			}
		}
	}
	return allowed, nil
}

func decodeSource(member nfnetlink.Attrs) (f plan.Frontend, source netip.Prefix) {
	address := func(attribute uint16) (addr netip.Addr) {
		for _, ip := range member.Get(attribute).All() {
			addr, _ = netip.AddrFromSlice(ip)
		}
		return addr
	}
	port, protocol := member.Get(nl.IPSET_ATTR_PORT), member.Get(nl.IPSET_ATTR_PROTO)
	if len(port) == 2 && len(protocol) == 1 {
		f = plan.Frontend{
			Addr: address(nl.IPSET_ATTR_IP), Port: binary.BigEndian.Uint16(port), Protocol: model.Protocol(protocol[0]),
		}
	}
	from := address(nl.IPSET_ATTR_IP2)
	if bits := member.Get(nl.IPSET_ATTR_CIDR2); len(bits) == 1 {
		return f, netip.PrefixFrom(from, int(bits[0]))
	}
	return f, netip.PrefixFrom(from, from.BitLen())
}
