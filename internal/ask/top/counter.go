// Package top counts the connections that pass through this node to each
// Service. It watches conntrack and the wire, not the rules: so it needs nothing
// of a data plane, its counts outlive any rule, and it costs nothing until it starts.
package top

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/mdlayher/socket"

	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

const eventsSysctl = "/proc/sys/net/netfilter/nf_conntrack_events"

// counter feeds a tally from the kernel.
type counter struct {
	events  *conntrack.Events
	tap     *socket.Conn // nil without the right to open one
	readers sync.WaitGroup
	// blind says what cannot be counted on this node.
	blind []string

	mu     sync.Mutex
	tally  tally
	lost   bool
	failed error
}

func startCounter(list []report.Owner, byEndpoint bool) (c *counter, err error) {
	c = &counter{tally: tally{counts: counts{}, byEndpoint: byEndpoint}}
	if err := c.follow(list); err != nil {
		return nil, err
	}
	c.events, err = conntrack.Subscribe()
	if err != nil {
		return nil, err
	}
	c.readers.Go(c.readEvents)
	if value, err := os.ReadFile(eventsSysctl); err != nil || strings.TrimSpace(string(value)) == "0" {
		c.blind = append(c.blind, "new connections are not counted: net.netfilter.nf_conntrack_events is 0 or missing")
	}
	c.tap, err = openTap()
	if err != nil {
		c.blind = append(c.blind, fmt.Sprint("only TCP refusals by endpoints are counted: ", err))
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
			c.locked(func() { c.lost = true })
		default:
			c.locked(func() { c.failed = err })
			return
		}
	}
}

func (c *counter) readTap() {
	for buffer := make([]byte, snapLength); ; {
		n, err := c.tap.Read(buffer)
		if err != nil {
			c.locked(func() { c.failed = err })
			return
		}
		if conn, attempt, ok := parseRefusal(buffer[:n]); ok {
			c.locked(func() { c.tally.refusal(conn, attempt, time.Now()) })
		}
	}
}

// take returns the new and refused connections since its last call, and whether
// some were missed.
func (c *counter) take() (taken counts, lost bool, err error) {
	c.locked(func() {
		taken, lost, err = c.tally.counts, c.lost, c.failed
		c.tally.counts, c.lost = counts{}, false
	})
	return taken, c.tap != nil && tapDropped(c.tap) || lost, err
}

// flows reads the whole table for the open and unanswered connections.
func (c *counter) flows(ctx context.Context) (counts, error) {
	flows, now := counts{}, time.Now()
	err := conntrack.List(ctx, func(e conntrack.Entry) {
		c.locked(func() { c.tally.flow(flows, e, now) })
	})
	return flows, err
}
