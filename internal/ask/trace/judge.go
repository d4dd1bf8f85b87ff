package trace

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// stallTime is how long a side must have waited. It is under a second, which is many a client's time-out.
	stallTime = 900 * time.Millisecond
	// largeData is about where a path's MTU begins to matter.
	largeData = 1200

	notListening = "Nothing listens on that port, or a firewall on the way rejects the client."
	mtuHint      = "If only large packets are lost, a link on the path has too small an MTU, and ICMP does not tell."
)

// A finding is how far one connection has got.
type finding struct {
	verdict result.TraceVerdict
	reason  string
	// onNode is set if a rule of this node is the likely cause, and cause if the tracer saw which.
	onNode bool
	cause  *step
	// ofAnswer is set if that acted on the answer.
	ofAnswer bool
	// final is set if waiting longer is unlikely to change it.
	final bool
}

// judge goes from the end of a connection's way back to its start. With
// complete, conntrack is known to have told of every entry, however short-lived.
func (e *evidence) judge(c *connection, complete bool, now time.Time) finding {
	up, down := e.wire(c)
	isService := e.frontend(c.Flow).Kind != ""
	replied := down != nil && (down.synced || c.Protocol == unix.IPPROTO_UDP)
	passed := replied || up != nil && up.left
	switch {
	case isService && (c.untracked || complete && c.entry == nil && passed):
		return finding{
			verdict: result.Untracked, onNode: true, final: c.untracked,
			reason: "Conntrack was told to ignore them, so no Service rule could translate them.",
		}
	case replied:
		f := judgeExchange(up, down, now)
		f.final = f.final && c.entry != nil
		return f
	case down != nil || c.unreachableFrom.IsValid():
		return e.judgeRefusal(c)
	case c.reset:
		return finding{verdict: result.Refused, reason: notListening + " The client has not had the refusal: " +
			"failover holds it back for up to 3 s, so that the next SYN can reach another endpoint."}
	case c.dropped != nil && c.dropped.dropped:
		return finding{verdict: result.Dropped, reason: e.intent(c, report.Dropped), onNode: true, cause: c.dropped}
	case c.entry == nil && !passed:
		f := finding{verdict: result.Dropped, reason: e.intent(c, report.Dropped), onNode: true, cause: c.dropped}
		if c.dropped != nil {
			f.reason = "A rule queued them for a program, such as a network policy's agent, which did not pass them."
		}
		return f
	case c.answerDropped != nil, c.entry != nil && c.entry.Replied && !c.trackedAt.IsZero() && !e.fromNode:
		return finding{
			verdict: result.Dropped, onNode: true, cause: c.answerDropped, ofAnswer: true,
			reason: "The endpoint answered, but its answer did not get through to the client.",
		}
	case c.entry != nil && c.entry.Replied && up == nil:
		return finding{verdict: result.Answered} // The tap has missed it.
	case isService && c.entry != nil && c.entry.Backend == c.To:
		return finding{
			verdict: result.Unanswered,
			reason:  "No Service rule translated them. Look in nat for a rule ahead of Sluice's.",
		}
	}
	return finding{verdict: result.Unanswered}
}

func (e *evidence) judgeRefusal(c *connection) finding {
	f := finding{verdict: result.Refused, final: c.entry != nil}
	switch {
	case c.entry == nil, c.dropped != nil && c.dropped.dropped:
		f.reason, f.onNode, f.cause, f.final = e.intent(c, report.Rejected), true, c.dropped, c.dropped != nil
	case c.unreachableFrom.IsValid() && c.unreachableFrom != c.To.Addr() && c.unreachableFrom != c.entry.Backend.Addr():
		f.verdict, f.reason = result.Unanswered, fmt.Sprintf("%s reports it as unreachable.", c.unreachableFrom)
	default:
		f.reason = notListening
	}
	return f
}

// intent says why Sluice's own rules have that verdict for a connection, if they do.
func (e *evidence) intent(c *connection, verdict report.Verdict) string {
	if f := e.frontend(c.Flow); f.Verdict == verdict {
		return fmt.Sprintf("Sluice means them to be %s: %s.", verdict, f.Reason)
	}
	return ""
}

// judgeExchange takes a connection that has had an answer to its first packet.
func judgeExchange(up, down *half, now time.Time) finding {
	if up == nil || !down.synced {
		return finding{verdict: result.Answered, final: true}
	}
	stalled := func(reason string) finding { return finding{verdict: result.Stalled, reason: reason} }
	ended := firstOf(now, up.brokeAt, down.brokeAt)
	switch asked := after(up.end, up.first+1); {
	case waits(up, down, ended):
		return stalled(lost("client", "endpoint", up.end-down.acked))
	case up.ackedAt.IsZero() && waits(down, up, ended):
		return stalled("The client never acknowledged the endpoint's answer.")
	case waits(down, up, ended):
		return stalled(lost("endpoint", "client", down.end-up.acked))
	case asked && !down.data && firstOf(ended, up.finishedAt, down.finishedAt).Sub(up.sentAt) >= stallTime:
		return stalled("The endpoint took the request, but is slow, or its answer is lost. " + mtuHint)
	case !down.data && !down.brokeAt.IsZero():
		return finding{verdict: result.Refused, reason: "It took the connection, and then reset it.", final: true}
	}
	closed := !up.finishedAt.IsZero() && !after(up.end, down.acked) && !down.finishedAt.IsZero() &&
		!after(down.end, up.acked)
	return finding{verdict: result.Answered, final: closed || ended != now}
}

// waits reports whether a side has had no acknowledgement of its data for stallTime.
func waits(sender, receiver *half, until time.Time) bool {
	outstanding := receiver.ackedAt.IsZero() || after(sender.end, receiver.acked)
	return outstanding && min(until.Sub(sender.sentAt), until.Sub(cmp.Or(receiver.ackedAt, sender.sentAt))) >= stallTime
}

func lost(sender, receiver string, size uint32) string {
	reason := fmt.Sprintf("The %s's data did not reach the %s.", sender, receiver)
	if size >= largeData {
		reason += " " + mtuHint
	}
	return reason
}

// firstOf returns the earliest of the times that are set.
func firstOf(first time.Time, others ...time.Time) time.Time {
	for _, t := range others {
		if !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}
