package conntrack

import (
	"encoding/binary"
	"net/netip"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// The conntrack libraries collect a whole dump in memory and cannot filter by
// protocol, so the few messages needed are coded here. These constants of
// linux/netfilter/nfnetlink_conntrack.h are the ones that package nl lacks.
const (
	ctaFilter          = 25
	ctaStatusMask      = 26
	ctaFilterOrigFlags = 1
	filterProtoNum     = 1 << 3
	filterProtoDstPort = 1 << 5
	statusSeenReply    = 1 << 1
	statusDstNAT       = 1 << 5
)

// flow is what matters of an entry.
type flow struct {
	protocol uint8
	dst      netip.AddrPort // Where the client sends.
	backend  netip.AddrPort // Where that ends up: the source of replies.
	replied  bool
}

// filter selects entries in the kernel. Kernels before 5.8 ignore it, and before
// 5.15 the part about the status.
type filter struct {
	protocol uint8
	port     uint16 // 0: any.
	without  uint32 // Status bits that must not be set.
}

func (f filter) encode() ([]byte, error) {
	flags := uint32(filterProtoNum)
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.Nested(nl.CTA_TUPLE_ORIG, func(e *netlink.AttributeEncoder) error {
		e.Nested(nl.CTA_TUPLE_PROTO, func(e *netlink.AttributeEncoder) error {
			e.Uint8(nl.CTA_PROTO_NUM, f.protocol)
			if f.port != 0 {
				flags |= filterProtoDstPort
				e.Uint16(nl.CTA_PROTO_DST_PORT, f.port)
			}
			return nil
		})
		return nil
	})
	e.Nested(ctaFilter, func(e *netlink.AttributeEncoder) error {
		e.Bytes(ctaFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, flags))
		return nil
	})
	if f.without != 0 {
		e.Uint32(nl.CTA_STATUS, 0)
		e.Uint32(ctaStatusMask, f.without)
	}
	return e.Encode()
}

// attrs is a list of netlink attributes. Reading it allocates nothing.
type attrs []byte

// get returns the payload of an attribute, or nil.
func (a attrs) get(kind uint16) attrs { return attrs(nfnetlink.Attrs(a).Get(kind)) }

// flow decodes an entry. It fails for protocols without ports.
func (a attrs) flow() (flow, bool) {
	orig, status := a.get(nl.CTA_TUPLE_ORIG), a.get(nl.CTA_STATUS)
	protocol := orig.get(nl.CTA_TUPLE_PROTO).get(nl.CTA_PROTO_NUM)
	dst := orig.addrPort(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	backend := a.get(nl.CTA_TUPLE_REPLY).addrPort(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	if len(protocol) != 1 || len(status) != 4 || !dst.IsValid() || !backend.IsValid() {
		return flow{}, false
	}
	return flow{protocol[0], dst, backend, binary.BigEndian.Uint32(status)&statusSeenReply != 0}, true
}

// client decodes where an entry's first packet came from.
func (a attrs) client() netip.AddrPort {
	return a.get(nl.CTA_TUPLE_ORIG).addrPort(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
}

// addrPort decodes one end of a tuple.
func (a attrs) addrPort(v4Kind, v6Kind, portKind uint16) netip.AddrPort {
	ips := a.get(nl.CTA_TUPLE_IP)
	ip := ips.get(v4Kind)
	if ip == nil {
		ip = ips.get(v6Kind)
	}
	addr, ok := netip.AddrFromSlice(ip)
	port := a.get(nl.CTA_TUPLE_PROTO).get(portKind)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
}

// identity returns the attributes that name this very entry. The id keeps a
// delete from hitting a successor with the same addresses.
func (a attrs) identity() ([]byte, error) {
	e := netlink.NewAttributeEncoder()
	e.Bytes(nl.CTA_TUPLE_ORIG|netlink.Nested, a.get(nl.CTA_TUPLE_ORIG))
	for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
		if value := a.get(kind); value != nil {
			e.Bytes(kind, value)
		}
	}
	return e.Encode()
}
