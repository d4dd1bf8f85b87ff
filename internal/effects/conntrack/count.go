package conntrack

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// gathering is how long events gather between two readings.
	gathering = 40 * time.Millisecond
	// longestWait is how long a quiet counter may take to notice that it is to stop.
	longestWait = 250 * time.Millisecond
	// readingLimit is the most events in one reading, so that a storm holds up no report.
	readingLimit = 20_000
	// listingPause is the least time between two listings of the table.
	listingPause = time.Second
	// reviewPause is the time from a change to the next report that all may have changed.
	reviewPause = 10 * time.Second
)

// Changed is told of the destinations whose connections have changed. all says that any may have.
type Changed func(destinations []Frontend, all bool)

// counter keeps Loads up to date, from events. It lists the table at the start,
// after events were lost, and for as long as there are flows that may end without one.
type counter struct {
	*Loads
	family   uint8
	feed     *nfnetlink.Feed
	dumps    nfnetlink.Conn
	listings budget.Budget
	// deaf says that the kernel's events are turned off.
	deaf, mustList   bool
	listAt, reviewAt time.Time
}

// Count follows a family's translated connections until ctx ends or it fails. Its
// first call of changed comes once all are counted. Afterwards l is empty.
func (l *Loads) Count(ctx context.Context, family ipfamily.Family, changed Changed) error {
	c := &counter{Loads: l, family: nfnetlink.Protocol(family), listings: budget.Budget{Share: 0.01}, mustList: true}
	var err error
	c.feed, err = nfnetlink.OpenFeed(8<<20, startsAndEnds(c.family),
		unix.NFNLGRP_CONNTRACK_NEW, unix.NFNLGRP_CONNTRACK_UPDATE, unix.NFNLGRP_CONNTRACK_DESTROY)
	if err != nil {
		return fmt.Errorf("subscribe to conntrack events: %w", err)
	}
	defer c.feed.Close()
	defer c.dumps.Close()
	l.locked(l.reset)
	defer l.locked(l.reset)
	for ctx.Err() == nil {
		if err := c.step(ctx, changed); err != nil {
			return err
		}
		time.Sleep(gathering)
		c.feed.Wait(longestWait)
	}
	return nil
}

func (c *counter) step(ctx context.Context, changed Changed) error {
	now, least := time.Now(), shortestWindow
	if c.deaf {
		least = max(listingPause, time.Until(c.listAt))
	}
	c.locked(func() { c.advance(now, least) })
	destinations, err := c.read()
	if err != nil {
		return fmt.Errorf("read conntrack events: %w", err)
	}
	all := false
	if c.mustList && !now.Before(c.listAt) {
		all, err = c.list(ctx)
		if err != nil {
			return err
		}
	}
	// An endpoint may be in Services to which none of its connections went.
	switch {
	case c.reviewAt.IsZero() && (all || len(destinations) > 0):
		c.reviewAt = now.Add(reviewPause)
	case !c.reviewAt.IsZero() && now.After(c.reviewAt):
		c.locked(c.forgetIdle)
		c.reviewAt, all = time.Time{}, true
	}
	if all || len(destinations) > 0 {
		changed(destinations, all)
	}
	return nil
}

// read takes in the events that wait.
func (c *counter) read() (destinations []Frontend, err error) {
	for range readingLimit {
		event, err := c.feed.Next()
		switch {
		case errors.Is(err, unix.EAGAIN):
			return destinations, nil
		case errors.Is(err, unix.ENOBUFS):
			c.mustList = true
			continue
		case err != nil:
			return nil, err
		}
		e, ok := entryOf(event.Attrs)
		id, ended := event.Uint32(nl.CTA_ID), uint8(event.Header.Type) == nl.IPCTNL_MSG_CT_DELETE || e.Closed
		c.mu.Lock()
		if ok && (ended && c.close(id) || !ended && c.open(id, target{e.Protocol, e.Backend}, true)) {
			destinations = append(destinations,
				Frontend{Protocol: e.Protocol, Addr: e.Destination.Addr(), Port: e.Destination.Port()})
		}
		c.mu.Unlock()
	}
	return destinations, nil
}

// list brings the flows in line with the table, and reports whether that is news.
func (c *counter) list(ctx context.Context) (changed bool, err error) {
	start := time.Now()
	c.locked(func() { c.listing, changed = c.listing+1, c.listing == 0 })
	translated := slices.Concat(nfnetlink.Uint32(nl.CTA_STATUS, statusDstNAT),
		nfnetlink.Uint32(ctaStatusMask, statusDstNAT))
	err = dump(ctx, &c.dumps, c.family, translated, func(a nfnetlink.Attrs) error {
		if e, ok := entryOf(a); ok && !e.Closed && a.Uint32(nl.CTA_STATUS)&statusDstNAT != 0 {
			c.mu.Lock()
			changed = c.open(a.Uint32(nl.CTA_ID), target{e.Protocol, e.Backend}, false) || changed
			c.mu.Unlock()
		}
		return nil
	})
	if err != nil {
		return false, err
	}
	c.deaf = !MakesEvents()
	c.locked(func() {
		closed, unheard := c.closeUnlisted()
		changed, c.mustList = changed || closed, unheard || c.deaf
	})
	c.listAt = time.Now().Add(max(listingPause, c.listings.Rest(time.Since(start))))
	return changed, nil
}

// startsAndEnds keeps, in the kernel, all other events from the socket: those of
// another family, of flows that are not translated, and of the steps of a handshake.
func startsAndEnds(family uint8) []bpf.Instruction {
	const familyAt, attributesAt = unix.NLMSG_HDRLEN, unix.NLMSG_HDRLEN + 4
	const typeAt, flagsAt = 4, 6
	// A filter loads in the network's byte order, and the header is in the host's.
	swapped := func(n uint16) uint32 {
		return uint32(binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, n)))
	}
	drop, keep := bpf.RetConstant{Val: 0}, bpf.RetConstant{Val: 1 << 16}
	// find goes from the offset in A to that of an attribute, and leaves it in X too.
	find := func(search bpf.Extension, attribute uint32) []bpf.Instruction {
		return []bpf.Instruction{
			bpf.LoadConstant{Dst: bpf.RegX, Val: attribute}, bpf.LoadExtension{Num: search},
			bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: 0, SkipTrue: 1}, drop, bpf.TAX{},
		}
	}
	toAttributes := bpf.LoadConstant{Dst: bpf.RegA, Val: attributesAt}
	return slices.Concat(
		[]bpf.Instruction{
			bpf.LoadAbsolute{Off: familyAt, Size: 1}, bpf.JumpIf{Val: uint32(family), SkipTrue: 1}, drop, toAttributes,
		},
		find(bpf.ExtNetlinkAttr, nl.CTA_STATUS),
		[]bpf.Instruction{
			bpf.LoadIndirect{Off: unix.NLA_HDRLEN, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: statusDstNAT, SkipTrue: 1}, drop,
			bpf.LoadAbsolute{Off: flagsAt, Size: 2},
			bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: swapped(unix.NLM_F_CREATE), SkipFalse: 1}, keep,
			bpf.LoadAbsolute{Off: typeAt, Size: 2},
			bpf.JumpIf{Val: swapped(unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_DELETE), SkipFalse: 1}, keep,
			toAttributes,
		},
		find(bpf.ExtNetlinkAttr, nl.CTA_PROTOINFO),
		find(bpf.ExtNetlinkAttrNested, nl.CTA_PROTOINFO_TCP),
		find(bpf.ExtNetlinkAttrNested, nl.CTA_PROTOINFO_TCP_STATE),
		[]bpf.Instruction{
			bpf.LoadIndirect{Off: unix.NLA_HDRLEN, Size: 1},
			bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: nl.TCP_CONNTRACK_LAST_ACK, SkipTrue: 1}, drop, keep,
		},
	)
}
