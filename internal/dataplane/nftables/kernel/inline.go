package kernel

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// InlineEndpoints returns the targets of a chain's rules of the form
// "dnat ip addr . port to ... map { 0 : 10.0.0.1 . 80 }".
func (r *Reader) InlineEndpoints(chain string) (endpoints []netip.AddrPort, err error) {
	var maps []string
	_, err = r.dump(unix.NFT_MSG_GETRULE, func(rule nfnetlink.Attrs) {
		lookedUp := ""
		for _, x := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
			switch kind := x.Name(unix.NFTA_EXPR_NAME); {
			case kind == "lookup":
				lookedUp = x.Get(unix.NFTA_EXPR_DATA).Name(unix.NFTA_LOOKUP_SET)
			case kind == "nat" && strings.HasPrefix(lookedUp, "__map"): // So nft names an anonymous map.
				maps = append(maps, lookedUp)
			}
		}
	}, nfnetlink.String(unix.NFTA_RULE_CHAIN, chain))
	for i := 0; i < len(maps) && err == nil; i++ {
		err = r.Elements(maps[i], func(e Entry) {
			port := max(0, len(e.Value)-4) // It is padded to a register.
			if addr, ok := netip.AddrFromSlice([]byte(e.Value[:port])); ok {
				endpoints = append(endpoints, netip.AddrPortFrom(addr, binary.BigEndian.Uint16([]byte(e.Value[port:]))))
			}
		})
	}
	return endpoints, err
}
