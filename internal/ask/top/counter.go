// Package top counts the connections that pass through this node to each
// Service. It watches conntrack and the wire, not the rules: so it needs nothing
// of a data plane, its counts outlive any rule, and it costs nothing until it starts.
package top

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// counter feeds a tally from the kernel.
type counter struct {
	events  *conntrack.Events
	tap     *tap.Tap // nil without the right to open one
	readers sync.WaitGroup
	// blind says what cannot be counted on this node.
	blind []string

	mu     sync.Mutex
	tally  tally
	lost   bool
	failed error
}

// startCounter counts drops only if asked to, since that reads every SYN that arrives.
func startCounter(list []report.Owner, byEndpoint, drops bool) (c *counter, err error) {
	c = &counter{tally: tally{counts: counts{}, byEndpoint: byEndpoint, arrivals: map[connection]arrival{}}}
	if err := c.follow(list); err != nil {
		return nil, err
	}
	c.events, err = conntrack.Subscribe()
	if err != nil {
		return nil, err
	}
	c.readers.Go(c.readEvents)
	if !conntrack.MakesEvents() {
		drops = false
		c.blind = append(c.blind,
			"new and dropped connections are not counted: net.netfilter.nf_conntrack_events is 0 or missing")
	}
	c.tap, err = tap.Open(tapFilter(drops))
	if err != nil {
		c.blind = append(c.blind, fmt.Sprint("only TCP refusals by endpoints are counted, and no drops: ", err))
	} else {
		c.readers.Go(c.readTap)
	}
	return c, nil
}

func (c *counter) close() {
	_ = c.events.Close()
	if c.tap != nil {
		_ = c.tap.Close()
	}
	c.readers.Wait()
}

// follow says which frontends to count from now on.
func (c *counter) follow(list []report.Owner) error {
	var local []netip.Addr
	for _, family := range ipfamily.All() {
		addresses, err := host.Addresses(family)
		if err != nil {
			return err
		}
		local = append(local, addresses...)
	}
	o := newOwners(list, local)
	c.locked(func() { c.tally.owners = o })
	return nil
}

func (c *counter) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *counter) readEvents() {
	for {
		switch event, err := c.events.Read(); {
		case err == nil:
			c.locked(func() { c.tally.event(event, time.Now()) })
		case errors.Is(err, conntrack.ErrEventsLost):
			c.locked(func() {
				c.lost = true
				clear(c.tally.arrivals) // Those whose events were lost must not count as dropped.
			})
		default:
			c.locked(func() { c.failed = err })
			return
		}
	}
}

func (c *counter) readTap() {
	for {
		p, err := c.tap.Read()
		if err != nil {
			c.locked(func() { c.failed = err })
			return
		}
		c.locked(func() {
			if refused, attempt, ok := p.Refusal(); ok {
				c.tally.refusal(refused, attempt, time.Now())
			} else if p.Connects() && !c.tally.connect(p.Flow, p.Seq, time.Now()) {
				c.lost = true
			}
		})
	}
}

// take returns the new, refused and dropped connections since its last call, and
// whether some were missed.
func (c *counter) take() (taken counts, lost bool, err error) {
	c.locked(func() {
		taken, lost, err = c.tally.counts, c.lost, c.failed
		c.tally.counts, c.lost = counts{}, false
	})
	return taken, c.tap != nil && c.tap.Overflowed() || lost, err
}

// flows reads the whole table for the open and unanswered connections. That also shows which were dropped.
func (c *counter) flows(ctx context.Context) (counts, error) {
	flows, now := counts{}, time.Now()
	err := conntrack.List(ctx, func(e conntrack.Entry) {
		c.locked(func() { c.tally.flow(flows, e, now) })
	})
	c.locked(func() { c.tally.countDrops(now) })
	return flows, err
}
