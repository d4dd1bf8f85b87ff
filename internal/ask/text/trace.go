package text

import (
	"fmt"
	"strings"

	"github.com/sluice/sluice/internal/ask/result"
)

// Trace prints how far a client's connections got.
func (p *Printer) Trace(t result.Trace) {
	p.Line(Plain("Connections from %s to %s in %s", t.From, t.Target, secondsLapse(t.Seconds)))
	if len(t.Outcomes) == 0 {
		p.Line()
		p.Line(Bad("Saw none."), Plain(" The client made no new connection, or it never arrived at this node."))
		p.Line(Plain("Check that the client is trying, that it dials this address in this IP family, and its routes."))
	}
	for _, o := range t.Outcomes {
		p.Line()
		style := Bad
		if o.Verdict == result.Answered {
			style = Good
		}
		p.Line(Plain("%s to %s/%s: ", Count(o.Connections, "connection"), o.To, o.Protocol), style("%s", fate(o)))
		if o.Reason != "" {
			p.Line(Plain("  %s", o.Reason))
		}
		by := "by"
		switch {
		case o.ByCounters && len(o.Rules) > 1:
			by = "perhaps by"
		case o.ByCounters:
			by = "going by its counter, by"
		}
		for _, rule := range o.Rules {
			p.Line(Plain("  %s %s", by, ruleName(rule)))
			if rule.Text != "" {
				p.Line(Dim("    %s", rule.Text))
			}
		}
		if o.Verdict == result.Unanswered && !o.Local && o.Endpoint != o.To {
			p.Line(Dim("  To follow them, run on the endpoint's node: sluice trace %s/%s --from %s",
				o.Endpoint, strings.ToLower(o.Protocol), o.Source))
		}
	}
	for _, note := range t.Notes {
		p.Line(Warn("Note: "), Plain("%s", note))
	}
}

func fate(o result.Outcome) string {
	peer := o.Endpoint.String()
	if o.Pod != "" {
		peer = fmt.Sprintf("pod %s (%s)", o.Pod, o.Endpoint)
	}
	if o.Local {
		peer += " on this node"
	} else if o.Node != "" {
		peer += " on node " + o.Node
	}
	switch {
	case o.Verdict == result.Untracked:
		return "untracked"
	case o.Verdict == result.Dropped, o.Verdict == result.Refused && !o.Endpoint.IsValid():
		return fmt.Sprint(o.Verdict, " on this node")
	case !o.Endpoint.IsValid():
		peer = "an endpoint"
	}
	switch o.Verdict {
	case result.Unanswered:
		return "sent to " + peer + ", and unanswered"
	case result.Stalled:
		return "stalled after the handshake with " + peer
	}
	return fmt.Sprint(o.Verdict, " by ", peer)
}

func ruleName(r result.TraceRule) string {
	name := fmt.Sprintf("%s table %s, chain %s", r.Backend, r.Table, r.Chain)
	switch {
	case r.Policy:
		return name + ", its policy"
	case r.Index > 0:
		name += fmt.Sprint(", rule ", r.Index)
	}
	if r.Handle != 0 {
		name += fmt.Sprintf(" (handle %d)", r.Handle)
	}
	return name
}
