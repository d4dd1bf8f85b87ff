package text

import (
	"fmt"

	"github.com/sluice/sluice/internal/ask/result"
)

// Top prints a sample of traffic, with at most limit rows unless that is 0.
func (p *Printer) Top(top result.Top, limit int) {
	where := "this node"
	if len(top.Nodes) > 0 {
		where = Count(len(top.Nodes), "node")
	}
	p.Line(Plain("Connections through %s in %s", where, secondsLapse(top.Seconds)))
	p.Line()
	title, traffic := "SERVICE", top.Services
	if len(top.Endpoints) > 0 {
		title, traffic = "SERVICE AND ENDPOINTS", append(traffic[:1:1], top.Endpoints...)
	}
	hidden := 0
	if limit > 0 && len(traffic) > limit {
		traffic, hidden = traffic[:limit], len(traffic)-limit
	}
	rows := [][]Span{{
		Dim("%s", title), Dim("%9s", "NEW/S"), Dim("%9s", "OPEN"), Dim("%10s", "UNANSWERED"), Dim("%9s", "REFUSED"),
		Dim("%9s", "DROPPED"),
	}}
	for _, line := range align(append(rows, mapRows(traffic, trafficRow)...)) {
		p.Line(line...)
	}
	if len(traffic) == 0 {
		p.Line(Plain("No Service had any."))
	}
	if hidden > 0 {
		p.Line(Dim("... and %s more (--limit=0 shows them)", number(hidden)))
	}
	for _, note := range top.Notes {
		p.Line(Warn("Note: "), Plain("%s", note))
	}
}

func trafficRow(t result.Traffic) []Span {
	name := Plain("%s", t.Service)
	if t.Endpoint.IsValid() {
		name = Plain("  %s", t.Endpoint)
	}
	rate := fmt.Sprintf("%.1f", t.NewPerSecond)
	if t.NewPerSecond >= 100 {
		rate = number(int(t.NewPerSecond))
	}
	trouble := func(width int, n uint64) Span {
		if n > 0 {
			return Bad("%*s", width, number(n))
		}
		return Plain("%*s", width, "0")
	}
	return []Span{
		name, Plain("%9s", rate), Plain("%9s", number(t.Open)), trouble(10, t.Unanswered), trouble(9, t.Refused),
		trouble(9, t.Dropped),
	}
}
