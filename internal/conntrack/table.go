package conntrack

import (
	"context"
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// dumpBuffer is the most that the kernel puts into one datagram of a dump.
const dumpBuffer = 32 << 10

// table is one family's part of the kernel's table.
type table struct {
	family uint8
	log    klog.Logger
	// Entries are deleted on one socket while the other streams a dump. Both stay
	// open, because closing one waits for any nftables commit in progress.
	dumps, requests *netlink.Conn
}

func (t *table) open() (err error) {
	if t.requests != nil {
		return nil
	}
	if t.dumps, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: dumpBuffer}); err != nil {
		return err
	}
	t.requests, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
	return err
}

func (t *table) close() {
	for _, conn := range []*netlink.Conn{t.dumps, t.requests} {
		if conn != nil {
			_ = conn.Close()
		}
	}
	t.dumps, t.requests = nil, nil
}

// sweep deletes the stale entries among those that the filters select.
func (t *table) sweep(ctx context.Context, filters []filter, stale func(flow) bool) (deleted int, err error) {
	defer func() {
		if err != nil {
			t.close() // Replies may be left unread.
		}
	}()
	if err := t.open(); err != nil {
		return 0, fmt.Errorf("open a conntrack socket: %w", err)
	}
	for _, f := range filters {
		err := t.dump(ctx, f, func(e attrs) error {
			gone, err := t.deleteIf(e, stale)
			if gone {
				deleted++
			}
			return err
		})
		if err != nil {
			return deleted, err
		}
	}
	return deleted, nil
}

func (t *table) dump(ctx context.Context, f filter, visit func(attrs) error) error {
	selector, err := f.encode()
	if err == nil {
		_, err = t.dumps.Send(t.message(nl.IPCTNL_MSG_CT_GET, netlink.Dump, selector))
	}
	if err != nil {
		return fmt.Errorf("ask for conntrack entries: %w", err)
	}
	for m, err := range t.dumps.ReceiveIter() {
		if err != nil {
			return fmt.Errorf("list conntrack entries: %w", err)
		}
		if err := errors.Join(visit(entry(m)), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// deleteIf deletes the entry if it is stale, and reports whether it did.
func (t *table) deleteIf(e attrs, stale func(flow) bool) (bool, error) {
	f, ok := e.flow()
	if !ok || !stale(f) {
		return false, nil
	}
	if f.protocol == unix.IPPROTO_TCP {
		// The handshake may have finished since the dump.
		replies, err := t.request(nl.IPCTNL_MSG_CT_GET, 0, e)
		if len(replies) == 0 {
			return false, err
		}
		e = entry(replies[0])
		if f, ok = e.flow(); !ok || !stale(f) {
			return false, nil
		}
	}
	replies, err := t.request(nl.IPCTNL_MSG_CT_DELETE, netlink.Acknowledge, e)
	if len(replies) == 0 {
		return false, err
	}
	t.log.V(4).Info("Deleted a stale conntrack entry", "protocol", f.protocol, "frontend", f.dst, "backend", f.backend)
	return true, nil
}

// request acts on one entry. It returns no reply, and no error, if that is gone.
func (t *table) request(operation netlink.HeaderType, flags netlink.HeaderFlags, e attrs) ([]netlink.Message, error) {
	id, err := e.identity()
	if err != nil {
		return nil, err
	}
	replies, err := t.requests.Execute(t.message(operation, flags, id))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("delete a conntrack entry: %w", err)
	}
	return replies, nil
}

func (t *table) message(operation netlink.HeaderType, flags netlink.HeaderFlags, payload []byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | operation, Flags: netlink.Request | flags},
		Data:   append([]byte{t.family, unix.NFNETLINK_V0, 0, 0}, payload...),
	}
}
