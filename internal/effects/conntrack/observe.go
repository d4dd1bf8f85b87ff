package conntrack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/host/sysctl"
)

// Entry is a tracked connection, for those who only look.
type Entry struct {
	Protocol uint8
	// Client sends to Destination, and Backend answers.
	Client, Destination, Backend netip.AddrPort
	Replied                      bool
	// Source is the client as Backend sees it.
	Source netip.AddrPort
	// Closed marks a TCP connection that has ended, and whose entry lingers.
	Closed bool
	// Unacknowledged says that a TCP client has sent more than its server has acknowledged.
	Unacknowledged bool
}

func entryOf(a nfnetlink.Attrs) (Entry, bool) {
	f, ok := flowOf(a)
	const dataUnacknowledged = 0x10 << 8 // The flags come before their mask.
	tcp := a.Get(nl.CTA_PROTOINFO).Get(nl.CTA_PROTOINFO_TCP)
	state := tcp.Uint8(nl.CTA_PROTOINFO_TCP_STATE)
	return Entry{
		Protocol: f.protocol, Destination: f.dst, Backend: f.backend, Replied: f.replied,
		Client: a.Get(nl.CTA_TUPLE_ORIG).Source(), Source: a.Get(nl.CTA_TUPLE_REPLY).Destination(),
		Closed: state >= nl.TCP_CONNTRACK_LAST_ACK && state <= nl.TCP_CONNTRACK_CLOSE,

		Unacknowledged: tcp.Uint16(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL)&dataUnacknowledged != 0,
	}, ok
}

// List visits the entries of both families, and keeps none in memory.
func List(ctx context.Context, visit func(Entry)) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	return dump(ctx, &conn, unix.AF_UNSPEC, nil, func(a nfnetlink.Attrs) error {
		if e, ok := entryOf(a); ok {
			visit(e)
		}
		return nil
	})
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
	socket nfnetlink.Conn
	buffer [8 << 10]byte
}

// MakesEvents reports whether the sysctl net.netfilter.nf_conntrack_events lets the kernel make any.
// A kernel that was built without them has no such sysctl.
func MakesEvents() bool {
	events, err := sysctl.Host.Get("net/netfilter/nf_conntrack_events")
	return err == nil && events != 0
}

// Subscribe starts to collect events.
func Subscribe() (*Events, error) {
	e := &Events{}
	if err := e.socket.Subscribe(8<<20, unix.NFNLGRP_CONNTRACK_NEW, unix.NFNLGRP_CONNTRACK_DESTROY); err != nil {
		return nil, errors.Join(fmt.Errorf("subscribe to conntrack events: %w", err), e.Close())
	}
	return e, nil
}

// Close ends a Read that waits.
func (e *Events) Close() error { return e.socket.Close() }

// Read waits for the next event.
func (e *Events) Read() (Event, error) {
	for {
		m, err := e.socket.Read(e.buffer[:])
		if errors.Is(err, unix.ENOBUFS) || errors.Is(err, unix.EBADMSG) {
			return Event{}, ErrEventsLost
		} else if err != nil {
			return Event{}, err
		}
		ended := uint8(m.Header.Type) == nl.IPCTNL_MSG_CT_DELETE
		entry, ok := entryOf(m.Attrs)
		if ok && (!ended || m.Header.PID == 0) {
			return Event{entry, ended}, nil
		}
	}
}
