package nfnetlink

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
)

// Tuple encodes one direction of a conntrack entry.
func Tuple(kind uint16, protocol uint8, from, to netip.AddrPort) []byte {
	source, destination := uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if to.Addr().Is6() {
		source, destination = nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	return Nested(kind,
		Nested(nl.CTA_TUPLE_IP, Attr(source, from.Addr().AsSlice()...), Attr(destination, to.Addr().AsSlice()...)),
		Nested(nl.CTA_TUPLE_PROTO, Attr(nl.CTA_PROTO_NUM, protocol),
			Uint16(nl.CTA_PROTO_SRC_PORT, from.Port()), Uint16(nl.CTA_PROTO_DST_PORT, to.Port())))
}

// Source decodes one end of a tuple. It is invalid for a protocol without ports.
func (a Attrs) Source() netip.AddrPort {
	return a.end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
}

// Destination decodes the other.
func (a Attrs) Destination() netip.AddrPort {
	return a.end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}

func (a Attrs) end(v4Kind, v6Kind, portKind uint16) netip.AddrPort {
	ips := a.Get(nl.CTA_TUPLE_IP)
	ip := ips.Get(v4Kind)
	if ip == nil {
		ip = ips.Get(v6Kind)
	}
	addr, ok := netip.AddrFromSlice(ip)
	port := a.Get(nl.CTA_TUPLE_PROTO).Get(portKind)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
}
