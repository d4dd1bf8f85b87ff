package trace

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host/tap"
)

const (
	// maxFlows bounds what is kept of packets that may turn out to be a followed connection's.
	maxFlows = 1 << 15
	// maxPath bounds the rules that are kept of a connection's way.
	maxPath = 32
	// unansweredLife is less than conntrack keeps a connect that gets no answer, even with tuned time-outs.
	unansweredLife = 10 * time.Second
)

// evidence collects what the tap, conntrack and the tracer tell, in whatever order. It touches no kernel.
type evidence struct {
	*scope
	// room is how many more connections may be followed.
	room        int
	connections map[tap.Flow]*connection
	// byClient finds a connection whose destination has been translated.
	byClient map[destination]*connection
	// halves has the flows as they were on the wire.
	halves map[tap.Flow]*half
}

type connection struct {
	tap.Flow
	// entry is nil as long as conntrack is not known to have one. It takes one only after the last rule.
	entry *conntrack.Entry
	// trackedAt is set if that entry was made during the trace, so that all it knows is recent.
	trackedAt time.Time
	// reset says that a reset in answer to the SYN has ended that entry.
	reset bool
	// unreachableFrom is the sender of an ICMP error about the connection.
	unreachableFrom netip.Addr

	// path has the first rules that it matched, up to the point where it showed to be untracked.
	path      []place
	untracked bool
	// dropped is the last step that dropped or queued a packet of the client, and answerDropped one to it.
	dropped, answerDropped *step
}

// half is what one side of a connection has sent.
type half struct {
	// left is set if it was seen on its way out of the node.
	left bool

	// The rest is for TCP. The side has sent all from its SYN's number first to end, and has acknowledged up to acked.
	synced              bool
	first, end, acked   uint32
	data                bool
	sentAt, ackedAt     time.Time // when end and acked last rose
	finishedAt, brokeAt time.Time // of its first FIN and RST
}

func newEvidence(s *scope) *evidence {
	return &evidence{
		scope:       s,
		connections: map[tap.Flow]*connection{}, byClient: map[destination]*connection{}, halves: map[tap.Flow]*half{},
	}
}

// begin returns the connection of a flow. It is nil if that is out of scope, or one too many.
func (e *evidence) begin(f tap.Flow) *connection {
	if e.connections[f] == nil && e.room > 0 && e.follows(f) {
		c := &connection{Flow: f}
		e.connections[f], e.byClient[destination{f.Protocol, f.From}] = c, c
		e.room--
	}
	return e.connections[f]
}

func (e *evidence) packet(p tap.Packet, now time.Time) {
	if quoted, ok := p.Unreachable(); ok {
		c := e.byClient[destination{quoted.Protocol, quoted.From}]
		if c == nil && e.fromNode { // The node's own packet may have been refused before any interface saw it.
			c = e.begin(quoted.Flow)
		}
		if c != nil {
			c.unreachableFrom = p.From.Addr()
		}
		return
	}
	refused, _, refuses := p.Refusal()
	datagram := p.Protocol == unix.IPPROTO_UDP
	if refuses && e.fromNode {
		e.begin(refused)
	} else if datagram || p.Connects() {
		e.begin(p.Flow)
	}
	h := e.halves[p.Flow]
	opens := datagram || refuses || p.Flags&tap.SYN != 0
	if h == nil && (!opens || len(e.halves) >= maxFlows) {
		return
	}
	if h == nil || p.Flags&tap.SYN != 0 && (!h.synced || h.first != p.Seq) {
		h = &half{synced: p.Flags&tap.SYN != 0, first: p.Seq, end: p.Seq}
		e.halves[p.Flow] = h
	}
	h.left = h.left || p.Outgoing
	if !datagram {
		h.segment(p, now)
	}
}

// after compares sequence numbers, which wrap around.
func after(a, b uint32) bool { return int32(a-b) > 0 }

// segment counts only what is new, so a second copy of a packet changes nothing.
func (h *half) segment(p tap.Packet, now time.Time) {
	if p.Flags&tap.RST != 0 {
		if h.brokeAt.IsZero() {
			h.brokeAt = now
		}
		return
	}
	// Even a bare ACK tells how far its side has got, and so shows data that was lost on the way here.
	end := p.Seq + uint32(p.Data)
	if p.Flags&tap.SYN != 0 {
		end++
	}
	if h.finishedAt.IsZero() && after(end, h.end) {
		h.end, h.sentAt = end, now
	}
	h.data = h.data || p.Data > 0
	if p.Flags&tap.FIN != 0 && h.finishedAt.IsZero() {
		h.finishedAt = now
	}
	if p.Flags&tap.ACK != 0 && (h.ackedAt.IsZero() || after(p.Ack, h.acked)) {
		h.acked, h.ackedAt = p.Ack, now
	}
}

func flowOf(entry conntrack.Entry) tap.Flow {
	return tap.Flow{Protocol: entry.Protocol, From: entry.Client, To: entry.Destination}
}

// tracked takes an entry that conntrack has just made.
func (e *evidence) tracked(entry conntrack.Entry, now time.Time) {
	if c := e.begin(flowOf(entry)); c != nil {
		c.entry, c.trackedAt, c.reset = &entry, now, false
	}
}

// ended takes an entry that the kernel has ended. It does so at once if a reset answers
// the SYN, whether or not that reaches the client.
func (e *evidence) ended(entry conntrack.Entry, now time.Time) {
	if c := e.connections[flowOf(entry)]; c != nil && c.Protocol == unix.IPPROTO_TCP {
		c.reset = !entry.Replied && now.Sub(c.trackedAt) < unansweredLife
	}
}

// listed takes an entry of the table. A closed one may be left from an earlier connection on the same ports.
func (e *evidence) listed(entry conntrack.Entry) {
	c := e.connections[flowOf(entry)]
	if c != nil && (!entry.Closed || c.entry != nil || e.halves[c.Reverse()] != nil) {
		c.entry = &entry
	}
}

func (e *evidence) step(s step) {
	if s.ours && s.chain == markChain {
		e.begin(s.flow)
	}
	if c := e.byClient[destination{s.flow.Protocol, s.flow.To}]; c != nil && s.dropped {
		c.answerDropped = &s
	}
	switch c := e.byClient[destination{s.flow.Protocol, s.flow.From}]; {
	case c == nil:
	case s.ours:
		c.untracked = c.untracked || s.chain == untrackedChain && s.handle != 0
	case s.dropped || s.queued:
		c.dropped = &s
	case !c.untracked && s.handle != 0 && len(c.path) < maxPath:
		c.path = append(c.path, s.place)
	}
}

// wire returns what the client has sent and got. Either is nil if none of it was seen.
func (e *evidence) wire(c *connection) (up, down *half) {
	up, down = e.halves[c.Flow], e.halves[c.Reverse()]
	if c.entry != nil && e.fromNode {
		translated := tap.Flow{Protocol: c.Protocol, From: c.entry.Source, To: c.entry.Backend}
		up, down = cmp.Or(up, e.halves[translated]), cmp.Or(down, e.halves[translated.Reverse()])
	}
	return up, down
}
