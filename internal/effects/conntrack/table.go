package conntrack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/host/sockets"
)

// table is one family's part of the kernel's table.
type table struct {
	family uint8
	log    klog.Logger
	// Entries are deleted on one socket while the other streams a dump. Both stay
	// open, because closing one waits for any nftables commit in progress.
	dumps, requests nfnetlink.Conn
	reply           [8 << 10]byte
}

// close leaves the next sweep to open other sockets.
func (t *table) close() {
	_, _ = t.dumps.Close(), t.requests.Close()
	t.dumps, t.requests = nfnetlink.Conn{}, nfnetlink.Conn{}
}

// sweep deletes the stale entries among those that the filters select.
func (t *table) sweep(ctx context.Context, filters []filter, stale func(flow) bool) (deleted int, err error) {
	defer func() {
		if err != nil {
			t.close() // Replies may be left unread.
		}
	}()
	// Opened now, and not at the first stale entry, so that the number of descriptors is steady.
	if err := t.requests.Open(); err != nil {
		return 0, fmt.Errorf("open a netfilter socket: %w", err)
	}
	// The socket table is slow to read, and few sweeps need it.
	open := sync.OnceValues(openConnections)
	for _, f := range filters {
		err := dump(ctx, &t.dumps, t.family, f.encode(), func(e nfnetlink.Attrs) error {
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

// deleteIf deletes the entry if it is stale, and reports whether it did.
func (t *table) deleteIf(e nfnetlink.Attrs, stale func(flow) bool, open func() (connections, error)) (bool, error) {
	f, ok := flowOf(e)
	if !ok || !stale(f) {
		return false, nil
	}
	const subsystem = unix.NFNL_SUBSYS_CTNETLINK
	id := identity(e)
	if f.protocol == unix.IPPROTO_TCP {
		// The handshake may have finished since the dump.
		now, err := t.requests.Get(nfnetlink.Request(subsystem, nl.IPCTNL_MSG_CT_GET, t.family, 0, id), t.reply[:])
		if err != nil {
			return false, unlessGone("read", err)
		}
		f, ok = flowOf(now)
		if !ok || !stale(f) {
			return false, nil
		}
	}
	client := e.Get(nl.CTA_TUPLE_ORIG).Source()
	if f.protocol == unix.IPPROTO_TCP && f.replied && t.mayBeOpen(f.dst, client, open) {
		return false, nil
	}
	_, err := t.requests.Execute(nfnetlink.Request(subsystem, nl.IPCTNL_MSG_CT_DELETE, t.family, unix.NLM_F_ACK, id))
	if err != nil {
		return false, unlessGone("delete", err)
	}
	t.log.V(4).Info("Deleted a stale conntrack entry", "protocol", f.protocol, "frontend", f.dst, "backend", f.backend)
	return true, nil
}

// connections has the local and the remote end of TCP sockets.
type connections map[[2]netip.AddrPort]bool

// openConnections returns the TCP connections that end on the node, in any state.
func openConnections() (connections, error) {
	all, err := sockets.List()
	open := connections{}
	for s := range all {
		if s.TCP {
			open[[2]netip.AddrPort{s.Local, s.Remote}] = true
		}
	}
	return open, err
}

func (t *table) mayBeOpen(local, remote netip.AddrPort, open func() (connections, error)) bool {
	all, err := open()
	if err != nil {
		t.log.V(2).Info("Cannot tell whether a connection is open, so its conntrack entry stays", "err", err)
	}
	return err != nil || all[[2]netip.AddrPort{local, remote}]
}

func unlessGone(verb string, err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("%s a conntrack entry: %w", verb, err)
}
