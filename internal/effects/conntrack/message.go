package conntrack

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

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
	// Status bits that must be set, and that must not.
	with, without uint32
}

func (f filter) encode() []byte {
	flags, tuple := uint32(filterProtoNum), nfnetlink.Attr(nl.CTA_PROTO_NUM, f.protocol)
	if f.port != 0 {
		flags, tuple = flags|filterProtoDstPort, append(tuple, nfnetlink.Uint16(nl.CTA_PROTO_DST_PORT, f.port)...)
	}
	fields := nfnetlink.Attr(ctaFilterOrigFlags, binary.NativeEndian.AppendUint32(nil, flags)...)
	encoded := slices.Concat(nfnetlink.Nested(nl.CTA_TUPLE_ORIG, nfnetlink.Nested(nl.CTA_TUPLE_PROTO, tuple)),
		nfnetlink.Nested(ctaFilter, fields))
	if f.with|f.without == 0 {
		return encoded
	}
	return slices.Concat(encoded, nfnetlink.Uint32(nl.CTA_STATUS, f.with),
		nfnetlink.Uint32(ctaStatusMask, f.with|f.without))
}

// flowOf decodes an entry. It fails for protocols without ports.
func flowOf(entry nfnetlink.Attrs) (flow, bool) {
	orig, status := entry.Get(nl.CTA_TUPLE_ORIG), entry.Get(nl.CTA_STATUS)
	protocol := orig.Get(nl.CTA_TUPLE_PROTO).Get(nl.CTA_PROTO_NUM)
	dst, backend := orig.Destination(), entry.Get(nl.CTA_TUPLE_REPLY).Source()
	if len(protocol) != 1 || len(status) != 4 || !dst.IsValid() || !backend.IsValid() {
		return flow{}, false
	}
	return flow{protocol[0], dst, backend, binary.BigEndian.Uint32(status)&statusSeenReply != 0}, true
}

// identity returns the attributes that name this very entry. The id keeps a
// delete from hitting a successor with the same addresses.
func identity(entry nfnetlink.Attrs) []byte {
	id := nfnetlink.Nested(nl.CTA_TUPLE_ORIG, entry.Get(nl.CTA_TUPLE_ORIG))
	for _, kind := range []uint16{nl.CTA_ZONE, nl.CTA_ID} {
		if value := entry.Get(kind); value != nil {
			id = append(id, nfnetlink.Attr(kind, value...)...)
		}
	}
	return id
}

// dump visits the entries of a family, or with AF_UNSPEC of both, and keeps none in memory.
func dump(
	ctx context.Context, conn *nfnetlink.Conn, family uint8, filter []byte, visit func(nfnetlink.Attrs) error,
) error {
	request := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, family, unix.NLM_F_DUMP, filter)
	for reply, err := range conn.Stream(request) {
		if err != nil {
			return fmt.Errorf("list conntrack entries: %w", err)
		}
		if err := errors.Join(visit(reply.Attrs), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}
