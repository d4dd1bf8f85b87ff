package top

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// answerTime is how long a connect may go without a reply before it counts as unanswered.
	answerTime = 500 * time.Millisecond
	// Connections are remembered in two generations, each of which lasts this long or holds this many.
	generationTime = 2 * time.Second
	generationSize = 1 << 15
)

// frontend has the unspecified address of its family for a NodePort.
type frontend struct {
	protocol uint8
	address  netip.AddrPort
}

// owners finds the Service of a connection. It does not change.
type owners struct {
	services map[frontend]string
	local    []netip.Addr
}

func newOwners(list []report.Owner, local []netip.Addr) *owners {
	o := &owners{make(map[frontend]string, len(list)), local}
	for _, f := range list {
		if !f.Address.IsValid() {
			f.Address = ipfamily.Family(f.Family).Unspecified()
		}
		o.services[frontend{uint8(model.ParseProtocol(f.Protocol)), netip.AddrPortFrom(f.Address, f.Port)}] = f.Service
	}
	return o
}

// of returns "" for traffic that is no Service's.
func (o *owners) of(c connection) string {
	service, found := o.services[frontend{c.Protocol, c.To}]
	if addr := c.To.Addr(); !found && (addr.IsLoopback() || slices.Contains(o.local, addr)) {
		return o.services[frontend{c.Protocol, netip.AddrPortFrom(ipfamily.Of(addr).Unspecified(), c.To.Port())}]
	}
	return service
}

// connection goes from the client to the address that it dialled.
type connection = tap.Flow

func connectionOf(e conntrack.Entry) connection {
	return connection{Protocol: e.Protocol, From: e.Client, To: e.Destination}
}

// memo is what is known of a recent connection.
type memo struct {
	started time.Time // zero if conntrack has not reported it
	backend netip.AddrPort
	// An endpoint's refusal can show both on the wire and in conntrack, in either
	// order. The greater of the two numbers is the true one.
	tapped, tracked int
	// attempt is the last one tapped. A bridge sends a packet twice.
	attempt uint32
}

// subject is a Service, or one endpoint of it.
type subject struct {
	service  string
	endpoint netip.AddrPort
}

// counts are numbers by subject. Of a result.Traffic only those are filled in.
type counts map[subject]*result.Traffic

func (c counts) at(s subject) *result.Traffic {
	if c[s] == nil {
		c[s] = &result.Traffic{Service: s.service, Endpoint: s.endpoint}
	}
	return c[s]
}

// tally turns events and packets into counts. It touches no kernel.
type tally struct {
	owners *owners
	counts counts
	// byEndpoint also counts for each endpoint.
	byEndpoint bool

	young, old map[connection]*memo
	born       time.Time // of young
	arrivals   map[connection]arrival
}

func (t *tally) recall(c connection) *memo {
	if m := t.young[c]; m != nil {
		return m
	}
	return t.old[c]
}

// remember takes a connection that the node has sent on or refused.
func (t *tally) remember(c connection, now time.Time) *memo {
	delete(t.arrivals, c)
	if age := now.Sub(t.born); age > generationTime || len(t.young) >= generationSize {
		t.young, t.old, t.born = map[connection]*memo{}, t.young, now
		if age > 2*generationTime {
			t.old = nil
		}
	}
	m := t.recall(c)
	if m == nil {
		m = &memo{}
		t.young[c] = m
	}
	return m
}

// endpoint returns where to count for an endpoint, which is nowhere unless byEndpoint is set.
func (t *tally) endpoint(c counts, service string, backend netip.AddrPort) *result.Traffic {
	if !t.byEndpoint {
		return &result.Traffic{}
	}
	return c.at(subject{service, backend})
}

func (t *tally) event(e conntrack.Event, now time.Time) {
	c := connectionOf(e.Entry)
	service := t.owners.of(c)
	if service == "" || e.Ended && (e.Replied || e.Protocol != unix.IPPROTO_TCP) {
		return
	}
	m, total := t.remember(c, now), t.counts.at(subject{service: service})
	switch {
	case !e.Ended:
		total.New++
		endpoint := t.endpoint(t.counts, service, e.Backend)
		endpoint.New++
		if e.Protocol != unix.IPPROTO_TCP && m.tapped > 0 && m.started.IsZero() { // Its refusal was read first.
			endpoint.Refused++
		}
		m.started, m.backend = now, e.Backend
	case !m.started.IsZero():
		// A reset in answer to the SYN ends an entry at once. One that nobody
		// answers lasts for minutes, and is forgotten by then.
		t.endpoint(t.counts, service, e.Backend).Refused++
		m.tracked++
		if m.tracked > m.tapped {
			total.Refused++
		}
	}
}

func (t *tally) refusal(c connection, attempt uint32, now time.Time) {
	service := t.owners.of(c)
	if service == "" {
		return
	}
	m := t.remember(c, now)
	if m.tapped > 0 && m.attempt == attempt {
		return
	}
	m.attempt = attempt
	m.tapped++
	if m.tapped > m.tracked {
		t.counts.at(subject{service: service}).Refused++
	}
	if c.Protocol != unix.IPPROTO_TCP && m.backend.IsValid() {
		t.endpoint(t.counts, service, m.backend).Refused++
	}
}

// flow adds an entry of the table to flows.
func (t *tally) flow(flows counts, e conntrack.Entry, now time.Time) {
	c := connectionOf(e)
	service := t.owners.of(c)
	if service == "" || e.Closed {
		return
	}
	delete(t.arrivals, c)
	if e.Replied {
		flows.at(subject{service: service}).Open++
		t.endpoint(flows, service, e.Backend).Open++
	} else if m := t.recall(c); m == nil || now.Sub(m.started) >= answerTime {
		flows.at(subject{service: service}).Unanswered++
		t.endpoint(flows, service, e.Backend).Unanswered++
	}
}
