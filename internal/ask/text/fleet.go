package text

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/ask/result"
)

// stragglerRows is how many nodes of each kind a rollout names by default.
const stragglerRows = 20

// Fleet prints a row for each node, and a summary.
func (p *Printer) Fleet(fleet result.Fleet) {
	var header []Span
	for _, title := range []string{"NODE", "PROXY", "VERSION", "DATAPLANE", "HEALTH", "BEHIND", "NOTES"} {
		header = append(header, Dim("%s", title))
	}
	for _, line := range align(append([][]Span{header}, mapRows(fleet.Nodes, fleetRow)...)) {
		p.Line(line...)
	}

	proxies, troubled, skipped := map[string]int{}, 0, 0
	for _, n := range fleet.Nodes {
		if n.Proxy != "" {
			proxies[strings.TrimSpace(n.Proxy+" "+n.Version)]++
		}
		if n.Health == result.NodeSkipped {
			skipped++
		} else if n.Health != result.NodeHealthy {
			troubled++
		}
	}
	summary := []Span{Plain("%s", Count(len(fleet.Nodes), "node"))}
	for _, proxy := range slices.Sorted(maps.Keys(proxies)) {
		summary = append(summary, Plain(", %s on %s", number(proxies[proxy]), proxy))
	}
	if skipped > 0 {
		summary = append(summary, Plain(", %s skipped", number(skipped)))
	}
	verdict := Good("all healthy")
	switch {
	case troubled > 0:
		verdict = Bad("%s in trouble", number(troubled))
	case skipped == len(fleet.Nodes):
		verdict = Bad("none can run Sluice")
	}
	p.Line()
	for _, n := range fleet.Unreachable[:min(len(fleet.Unreachable), stragglerRows)] {
		p.Line(Bad("%s cannot reach the pods of %s", Count(len(n.From), "node"), cmp.Or(n.Name, "an unlisted node")))
	}
	p.Line(append(summary, Plain(": "), verdict)...)
}

func fleetRow(n result.FleetNode) []Span {
	cell := func(text string) Span { return Plain("%s", cmp.Or(text, "-")) }
	style := Bad
	switch n.Health {
	case result.NodeHealthy:
		style = Good
	case result.NodeStarting, result.NodeWarning:
		style = Warn
	case result.NodeSkipped:
		style = Dim
	}
	behind := ""
	if b := n.Behind; b != nil {
		behind = Count(b.Objects, "object")
		if b.Seconds > 0 {
			behind += ", " + secondsLapse(b.Seconds)
		}
	}
	return []Span{
		cell(n.Name), cell(n.Proxy), cell(n.Version), cell(n.Dataplane), style("%s", n.Health), cell(behind),
		Plain("%s", strings.Join(n.Notes, "; ")),
	}
}

func secondsLapse(seconds float64) string {
	return lapse(time.Duration(seconds * float64(time.Second)))
}

// Rollout prints the result of a wait. Unless all is set, it cuts long lists short.
func (p *Printer) Rollout(r result.Rollout, all bool) {
	state := fmt.Sprintf(" with %s is in the kernel of ", Count(r.ReadyEndpoints, "ready endpoint"))
	if r.Deleted {
		state = " is gone from the kernel of "
	}
	total, style := r.Confirmed+len(r.Lagging)+len(r.Unknown), Good
	if r.Confirmed < total || total == 0 {
		style = Bad
	}
	p.Line(Bold("%s", r.Service), Plain("%s", state), style("%s of %s", number(r.Confirmed), Count(total, "node")),
		Plain(", after %s", secondsLapse(r.Seconds)))

	s := p.sheet("  ", stragglerRows, all)
	row := func(n result.Straggler) []Span { return []Span{Plain("%s", n.Node), Plain("%s", n.Reason)} }
	s.rows("Lagging", mapRows(r.Lagging, row))
	s.rows("Unknown", mapRows(r.Unknown, row))
	s.rows("Skipped", mapRows(r.Skipped, row))
}
