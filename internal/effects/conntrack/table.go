package conntrack

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// table is one family's part of the kernel's table.
type table struct {
	family uint8
	log    klog.Logger
	// Entries are deleted on one socket while the other streams a dump. Both stay
	// open, because closing one waits for any nftables commit in progress.
	dumps, requests *nfnetlink.Conn
	reply           [8 << 10]byte
}

func (t *table) open() (err error) {
	if t.requests != nil {
		return nil
	}
	t.dumps, err = nfnetlink.Dial()
	if err != nil {
		return err
	}
	t.requests, err = nfnetlink.Dial()
	return err
}

func (t *table) close() {
	for _, conn := range []*nfnetlink.Conn{t.dumps, t.requests} {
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
	// The socket table is slow to read, and few sweeps need it.
	open := sync.OnceValues(openConnections)
	for _, f := range filters {
		err := t.dump(ctx, f, func(e attrs) error {
			gone, err := t.deleteIf(e, stale, open)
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
	if err != nil {
		return fmt.Errorf("ask for conntrack entries: %w", err)
	}
	for m, err := range t.dumps.Stream(t.message(nl.IPCTNL_MSG_CT_GET, netlink.Dump, selector)) {
		if err != nil {
			return fmt.Errorf("list conntrack entries: %w", err)
		}
		if err := errors.Join(visit(nfnetlink.Attributes(m)), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// deleteIf deletes the entry if it is stale, and reports whether it did.
func (t *table) deleteIf(e attrs, stale func(flow) bool, open func() (connections, error)) (bool, error) {
	f, ok := e.flow()
	if !ok || !stale(f) {
		return false, nil
	}
	id, err := e.identity()
	if err != nil {
		return false, err
	}
	if f.protocol == unix.IPPROTO_TCP {
		// The handshake may have finished since the dump.
		e, err = t.get(id)
		if err != nil {
			return false, unlessGone("read", err)
		}
		f, ok = e.flow()
		if !ok || !stale(f) {
			return false, nil
		}
	}
	if f.protocol == unix.IPPROTO_TCP && f.replied && t.mayBeOpen(connection{f.dst, e.client()}, open) {
		return false, nil
	}
	if _, err := t.requests.Execute(t.message(nl.IPCTNL_MSG_CT_DELETE, netlink.Acknowledge, id)); err != nil {
		return false, unlessGone("delete", err)
	}
	t.log.V(4).Info("Deleted a stale conntrack entry", "protocol", f.protocol, "frontend", f.dst, "backend", f.backend)
	return true, nil
}

func (t *table) mayBeOpen(c connection, open func() (connections, error)) bool {
	local, err := open()
	if err != nil {
		t.log.V(2).Info("Cannot tell whether a connection is open, so its conntrack entry stays", "err", err)
	}
	return err != nil || local[c]
}

func unlessGone(verb string, err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("%s a conntrack entry: %w", verb, err)
}

// get reads one entry, which is valid until the next get.
func (t *table) get(id []byte) (attrs, error) {
	m, err := t.requests.Get(t.message(nl.IPCTNL_MSG_CT_GET, 0, id), t.reply[:])
	return nfnetlink.Attributes(m), err
}

func (t *table) message(operation uint8, flags netlink.HeaderFlags, payload []byte) netlink.Message {
	return nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, operation, t.family, flags, payload)
}
