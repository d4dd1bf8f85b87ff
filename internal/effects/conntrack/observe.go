package conntrack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// Entry is a tracked connection, for those who only look.
type Entry struct {
	Protocol uint8
	// Client sends to Destination, and Backend answers.
	Client, Destination, Backend netip.AddrPort
	Replied                      bool
	// Closed marks a TCP connection that has ended, and whose entry lingers.
	Closed bool
}

func (a attrs) entry() (Entry, bool) {
	f, ok := a.flow()
	state := a.get(nl.CTA_PROTOINFO).get(nl.CTA_PROTOINFO_TCP).get(nl.CTA_PROTOINFO_TCP_STATE)
	return Entry{
		Protocol: f.protocol, Destination: f.dst, Backend: f.backend, Replied: f.replied,
		Client: a.client(),
		Closed: len(state) == 1 && state[0] >= nl.TCP_CONNTRACK_LAST_ACK && state[0] <= nl.TCP_CONNTRACK_CLOSE,
	}, ok
}

// List visits the entries of both families, and keeps none in memory.
func List(ctx context.Context, visit func(Entry)) error {
	conn, err := nfnetlink.Dial()
	if err != nil {
		return fmt.Errorf("open a conntrack socket: %w", err)
	}
	defer conn.Close()
	dump := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_GET, unix.AF_UNSPEC, netlink.Dump)
	for m, err := range conn.Stream(dump) {
		err = errors.Join(err, ctx.Err())
		if err != nil {
			return fmt.Errorf("list conntrack entries: %w", err)
		}
		if e, ok := attrs(nfnetlink.Attributes(m)).entry(); ok {
			visit(e)
		}
	}
	return nil
}

// Event is the start or the end of an Entry.
type Event struct {
	Entry
	// Ended is set if the kernel ended it. Deletions by programs are not reported.
	Ended bool
}

// ErrEventsLost says that the kernel dropped events because they were read too
// slowly. Reading can go on.
var ErrEventsLost = errors.New("conntrack events were lost")

// Events follows the entries that come and go. The kernel makes no events while
// nobody listens, and never waits for a listener.
type Events struct {
	socket *os.File
	buffer [8 << 10]byte
}

// Subscribe starts to collect events.
func Subscribe() (*Events, error) {
	const (
		groups     = 1<<(unix.NFNLGRP_CONNTRACK_NEW-1) | 1<<(unix.NFNLGRP_CONNTRACK_DESTROY-1)
		bufferSize = 8 << 20
	)
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, fmt.Errorf("open a conntrack socket: %w", err)
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize) != nil {
		// A user namespace gets what rmem_max allows.
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, bufferSize)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return nil, errors.Join(fmt.Errorf("subscribe to conntrack events: %w", err), unix.Close(fd))
	}
	return &Events{socket: os.NewFile(uintptr(fd), "conntrack events")}, nil
}

// Close ends a Read that waits.
func (e *Events) Close() error { return e.socket.Close() }

// Read waits for the next event.
func (e *Events) Read() (Event, error) {
	for {
		n, err := e.socket.Read(e.buffer[:])
		if errors.Is(err, unix.ENOBUFS) {
			return Event{}, ErrEventsLost
		} else if err != nil {
			return Event{}, err
		}
		messages, err := syscall.ParseNetlinkMessage(e.buffer[:n])
		if err != nil || len(messages) != 1 { // The kernel sends each event by itself.
			return Event{}, ErrEventsLost
		}
		m := messages[0]
		ended := uint8(m.Header.Type) == nl.IPCTNL_MSG_CT_DELETE
		entry, ok := attrs(nfnetlink.Attributes(netlink.Message{Data: m.Data})).entry()
		if ok && (!ended || m.Header.Pid == 0) {
			return Event{entry, ended}, nil
		}
	}
}
