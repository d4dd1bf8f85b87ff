package trace

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/host/tap"
)

// outcomes judges the connections of a closed session, names the rules, and adds up those that fared alike.
func (s *Session) outcomes(ctx context.Context, ended time.Time) []result.Outcome {
	e, book := s.evidence, ruleBook{}
	counters := sync.OnceValue(func() []counted { return risen(s.before, s.counters(ctx)) })
	outcomes, indexes := []result.Outcome{}, map[string]int{}
	for _, c := range e.connections {
		f := e.judge(c, !s.missed, ended)
		o := e.outcome(c, f)
		if f.cause != nil {
			o.Rules = []result.TraceRule{book.lookUp(ctx, e.family, f.cause.place).TraceRule}
		}
		for i := 0; f.verdict == result.Untracked && i < len(c.path); i++ {
			if rule := book.lookUp(ctx, e.family, c.path[i]); rule.untracks && o.Rules == nil {
				o.Rules = []result.TraceRule{rule.TraceRule}
			}
		}
		if f.onNode && o.Rules == nil {
			o.Rules = suspects(counters(), f.verdict, e.forms(c, f.ofAnswer))
			o.ByCounters = o.Rules != nil
		}
		if f.verdict == result.Dropped && o.Rules == nil && o.Reason == "" {
			o.Reason = "No rule was seen to do it. Check forwarding, routes, rp_filter, conntrack's fill and eBPF."
		}
		key := fmt.Sprint(o)
		if _, found := indexes[key]; !found {
			indexes[key], outcomes = len(outcomes), append(outcomes, o)
		}
		outcomes[indexes[key]].Connections++
	}
	// Connections that were answered go last.
	failures := func(o result.Outcome) int {
		if o.Verdict == result.Answered {
			return 0
		}
		return o.Connections
	}
	slices.SortFunc(outcomes, func(a, b result.Outcome) int {
		return cmp.Or(cmp.Compare(failures(b), failures(a)), a.To.Compare(b.To), cmp.Compare(a.Protocol, b.Protocol),
			a.Endpoint.Compare(b.Endpoint), cmp.Compare(a.Verdict, b.Verdict))
	})
	return outcomes
}

func (e *evidence) outcome(c *connection, f finding) result.Outcome {
	frontend := e.frontend(c.Flow)
	o := result.Outcome{
		Verdict: f.verdict, Service: frontend.Service, To: c.To, Protocol: protocolNames[c.Protocol], Reason: f.reason,
	}
	switch {
	case f.onNode && !f.ofAnswer:
	case c.entry != nil:
		o.Endpoint, o.Source = c.entry.Backend, c.entry.Source.Addr()
	case frontend.Kind == "":
		o.Endpoint, o.Source = c.To, c.From.Addr()
	}
	for _, endpoint := range frontend.Endpoints {
		if endpoint.Address == o.Endpoint {
			o.Local, o.Place = endpoint.Local, endpoint.Place
		}
	}
	for _, endpoint := range frontend.LeftOut { // It may have come back during the trace.
		if endpoint.Address == o.Endpoint {
			o.Place = endpoint.Place
		}
	}
	return o
}

// forms returns the addresses that a connection's first packet, or the answer to that, may have had in the rules.
func (e *evidence) forms(c *connection, ofAnswer bool) []tap.Flow {
	forms := []tap.Flow{c.Flow}
	for _, endpoint := range e.frontend(c.Flow).Endpoints {
		forms = append(forms, tap.Flow{Protocol: c.Protocol, From: c.From, To: endpoint.Address})
	}
	for i := 0; ofAnswer && i < len(forms); i++ {
		forms[i] = forms[i].Reverse()
	}
	return forms
}
