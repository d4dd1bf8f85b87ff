// Package conntrack deletes the connection-tracking entries that keep a flow
// from reaching a Service's endpoints.
//
// NAT rules see only a flow's first packet. A UDP flow, or a TCP connect that is
// still retrying, therefore keeps going to an endpoint that has left, or to none
// if it began before the rules. Deleting its entry lets the rules decide again.
// Other protocols are never touched, and a TCP entry that has seen a reply only
// if it leads past a NodePort's rules to a socket that is gone.
package conntrack

import (
	"context"
	"net/netip"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Config configures a Cleaner.
type Config struct {
	Family ipfamily.Family
	// OnPass, if set, is called after each pass over the kernel's table.
	OnPass func(deleted int, took time.Duration, err error)
}

// Frontend is what clients of a Service port address.
type Frontend struct {
	Protocol uint8      // unix.IPPROTO_TCP or unix.IPPROTO_UDP; others are ignored.
	Addr     netip.Addr // Zero for a NodePort.
	Port     uint16
}

// Cleaner keeps one family's entries in line with the committed rules. Its
// methods are safe for concurrent use, and only Run talks to the kernel.
type Cleaner struct {
	*state
	onPass   func(int, time.Duration, error)
	table    table
	wake     chan struct{}
	skipRest chan struct{} // The next pass finishes an earlier one's work, and does not rest first.
	urgent   chan struct{} // Clients wait for the next pass.
}

// New returns a Cleaner that does nothing until Run and Commit were called.
func New(ctx context.Context, cfg Config) *Cleaner {
	log := klog.FromContext(ctx).WithValues("family", cfg.Family)
	return &Cleaner{
		onPass:   cfg.OnPass,
		state:    newState(),
		table:    table{family: nfnetlink.Protocol(cfg.Family), log: log},
		wake:     make(chan struct{}, 1),
		skipRest: make(chan struct{}, 1),
		urgent:   make(chan struct{}, 1),
	}
}

// Commit asks for a pass, unless no change can have made an entry stale.
func (c *Cleaner) Commit() {
	if c.commit() {
		wakeup.Send(c.wake)
	}
}

// Urgent lets the next pass out of turn, since clients are waiting for a dead endpoint.
func (c *Cleaner) Urgent() { wakeup.Send(c.urgent) }

// Writing says that the kernel may get endpoints before Set does, so that their
// first flows are not taken for stale ones. Call recorded once the write is over
// and all its changes are set, in the order of the writes.
func (c *Cleaner) Writing() (recorded func()) {
	write := c.begin()
	return func() {
		if c.end(write) {
			wakeup.Send(c.skipRest)
			wakeup.Send(c.wake)
		}
	}
}

// Run makes passes until ctx ends, and then a last one if work is left.
func (c *Cleaner) Run(ctx context.Context) {
	defer c.table.close()
	defer c.finish(ctx)
	var (
		pace  = newPacer()
		again <-chan time.Time
	)
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.wake:
		case <-again:
		}
		urgent := c.rest(ctx, pace)
		if ctx.Err() != nil {
			return
		}
		cost, err := c.pass(ctx)
		pace.charge(cost, err != nil)
		if urgent {
			pace.nextUrgent = pace.urgentShare.Spend(cost)
		}
		if err != nil && pace.retry.Step == firstBackoff && ctx.Err() == nil {
			c.table.log.Error(err, "Cannot clean stale conntrack entries; will keep trying")
		}
		again = nil
		if c.passDue() {
			again = time.After(lateEntryDelay)
		}
	}
}

// rest waits for a pass's turn, and reports whether Urgent has cut that short.
func (c *Cleaner) rest(ctx context.Context, pace *pacer) (urgent bool) {
	for next := pace.next; ; {
		select {
		case <-c.urgent:
			if pace.nextUrgent.Before(next) {
				next, urgent = pace.nextUrgent, true
			}
			continue
		case <-ctx.Done():
		case <-c.skipRest:
		case <-time.After(time.Until(next)):
		}
		return urgent
	}
}

// finish does not leave work to the next start, which cannot learn of a frontend
// whose rules are gone.
func (c *Cleaner) finish(ctx context.Context) {
	const limit = 2 * time.Second
	if !c.passDue() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer cancel()
	if _, err := c.pass(ctx); err != nil {
		c.table.log.Error(err, "Stopping with stale conntrack entries left")
	}
}

// pass deletes what is stale, and returns the CPU time that it took. Unlike
// wall time, that does not grow when the node is busy.
func (c *Cleaner) pass(ctx context.Context) (time.Duration, error) {
	start := time.Now()
	filters := c.filters()
	if len(filters) == 0 {
		c.passed(start)
		return 0, nil
	}
	var deleted int
	var err error
	cost := cputime.Of(func() { deleted, err = c.table.sweep(ctx, filters, c.stale) })
	if err == nil {
		c.passed(start)
	}
	if c.onPass != nil && ctx.Err() == nil {
		c.onPass(deleted, time.Since(start), err)
	}
	return cost, err
}
