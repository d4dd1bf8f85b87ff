package conntrack

import (
	"context"
	"encoding/binary"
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
	reply           [8 << 10]byte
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
	id, err := e.identity()
	if err != nil {
		return false, err
	}
	if f.protocol == unix.IPPROTO_TCP {
		// The handshake may have finished since the dump.
		if e, err = t.get(id); err != nil {
			return false, unlessGone("read", err)
		}
		if f, ok = e.flow(); !ok || !stale(f) {
			return false, nil
		}
	}
	if _, err := t.requests.Execute(t.message(nl.IPCTNL_MSG_CT_DELETE, netlink.Acknowledge, id)); err != nil {
		return false, unlessGone("delete", err)
	}
	t.log.V(4).Info("Deleted a stale conntrack entry", "protocol", f.protocol, "frontend", f.dst, "backend", f.backend)
	return true, nil
}

func unlessGone(verb string, err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("%s a conntrack entry: %w", verb, err)
}

// get reads one entry, which is valid until the next get. It takes the reply from
// the socket itself: the kernel marks that as multi-part but sends no end, for
// which Receive would wait forever.
func (t *table) get(id []byte) (attrs, error) {
	if _, err := t.requests.Send(t.message(nl.IPCTNL_MSG_CT_GET, 0, id)); err != nil {
		return nil, err
	}
	raw, err := t.requests.SyscallConn()
	if err != nil {
		return nil, err
	}
	var (
		n       int
		readErr error
	)
	// The kernel has answered by the time that Send returns.
	err = raw.Control(func(fd uintptr) { n, readErr = unix.Read(int(fd), t.reply[:]) })
	if err = errors.Join(err, readErr); err != nil {
		return nil, err
	}
	var m netlink.Message
	if err := m.UnmarshalBinary(t.reply[:n]); err != nil {
		return nil, err
	}
	if m.Header.Type == netlink.Error && len(m.Data) >= 4 {
		return nil, unix.Errno(-int32(binary.NativeEndian.Uint32(m.Data)))
	}
	return entry(m), nil
}

func (t *table) message(operation netlink.HeaderType, flags netlink.HeaderFlags, payload []byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK<<8 | operation, Flags: netlink.Request | flags},
		Data:   append([]byte{t.family, unix.NFNETLINK_V0, 0, 0}, payload...),
	}
}
