package text

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/ask/result"
)

// Names writes a list, and cuts a long one short.
func Names(names []string) string {
	const shown = 8
	if len(names) <= shown+1 {
		return strings.Join(names, ", ")
	}
	return strings.Join(names[:shown], ", ") + " and " + Count(len(names)-shown, "other")
}

// SwapPlan prints what a swap is about to do.
func (p *Printer) SwapPlan(s result.Swap) {
	p.Line(Plain("DaemonSet "), Bold("%s", s.DaemonSet), Plain(": %s of %s to move to ",
		number(len(slices.Concat(s.Batches...))), Count(s.Nodes, "node")), Bold("%s", s.Image))
	sheet := p.sheet("  ", stragglerRows, s.DryRun)
	sheet.rows("Batches", mapRows(s.Batches, func(nodes []string) []Span {
		if s.DryRun {
			return []Span{Plain("%s", strings.Join(nodes, ", "))}
		}
		return []Span{Plain("%s", Names(nodes))}
	}))
	for _, note := range s.Notes {
		sheet.line("Note", Plain("%s", note))
	}
}

// Findings prints what the checks before a swap saw.
func (p *Printer) Findings(findings []result.Finding) {
	for _, f := range findings {
		label, where := Warn("  warning  "), ""
		if f.Stops {
			label = Bad("  stops    ")
		}
		if len(f.Nodes) > 0 {
			where = " (on " + Names(f.Nodes) + ")"
		}
		p.Line(label, Bold("%s", f.Name), Plain(": %s%s", f.Text, where))
		for _, detail := range f.Details {
			p.Line(Dim("           - %s", detail))
		}
	}
}

// SwapEnd prints how a swap ended.
func (p *Printer) SwapEnd(s result.Swap) {
	p.Line()
	switch {
	case s.DryRun && s.Failure != "":
		p.Line(Bad("It would stop"), Plain(": %s", s.Failure))
	case s.Failure != "":
		for i, line := range strings.Split(s.Failure, "\n") {
			if i == 0 {
				p.Line(Bad("Stopped"), Plain(": %s", line))
			} else {
				p.Line(Plain("  %s", line))
			}
		}
	}
	if s.DryRun {
		p.Line(Plain("This was a dry run: no proxy was changed."))
		return
	}
	if len(s.PutBack) > 0 {
		p.Line(Plain("Back on kube-proxy: %s.", Names(s.PutBack)))
	}
	p.Line(Plain("Sluice runs on "), Bold("%s of %s", number(s.OnSluice), Count(s.Nodes, "node")), Plain("."))
	if s.Open {
		p.Line(Plain("The swap stays open, and the DaemonSet's strategy is OnDelete. " +
			"Go on with --image and no choice of nodes, or go back with --undo."))
	}
}
