package conntrack

import (
	"context"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func (e Entry) open() bool {
	return e.Protocol == unix.IPPROTO_TCP && e.Replied && !e.Closed && e.Backend != e.Destination
}

// ListOpen visits a family's open TCP connections whose destination was translated.
func ListOpen(ctx context.Context, family ipfamily.Family, visit func(Entry)) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	translated := filter{protocol: unix.IPPROTO_TCP, with: statusDstNAT}
	return dump(ctx, &conn, nfnetlink.Protocol(family), translated.encode(), func(a nfnetlink.Attrs) error {
		if e, ok := entryOf(a); ok && e.open() {
			visit(e)
		}
		return nil
	})
}

// Table reads single entries. The zero Table is ready to use.
type Table struct {
	conn   nfnetlink.Conn
	buffer [8 << 10]byte
}

// Close closes its socket.
func (t *Table) Close() error { return t.conn.Close() }

// Again reads an entry of ListOpen again, and reports whether its connection is still open.
func (t *Table) Again(e Entry) (now Entry, open bool, err error) {
	a, err := t.conn.Get(nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET,
		nfnetlink.Protocol(ipfamily.Of(e.Client.Addr())), 0,
		nfnetlink.Tuple(nl.CTA_TUPLE_ORIG, e.Protocol, e.Client, e.Destination)), t.buffer[:])
	if err != nil {
		return Entry{}, false, unlessGone("read", err)
	}
	now, ok := entryOf(a)
	return now, ok && now.open() && now.Backend == e.Backend, nil
}
