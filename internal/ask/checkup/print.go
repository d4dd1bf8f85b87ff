package checkup

import (
	"strings"

	"github.com/sluice/sluice/internal/ask/text"
)

var resultStyles = map[Result]func(string, ...any) text.Span{
	Pass: text.Good, Warn: text.Warn, Fail: text.Bad, CouldNotCheck: text.Warn,
}

// Print writes the report for people: a line for each check, and below one that
// did not pass, what follows from it and what to do.
func (r Report) Print(p *text.Printer) {
	if len(r.Nodes) > 0 {
		p.Line(text.Bold("%s", text.Count(len(r.Nodes), "node")))
	} else {
		p.Line(text.Plain("Node "), text.Bold("%s", r.Node), text.Plain(", with the settings of %s", r.SettingsFrom))
	}
	p.Line()
	resultWidth, nameWidth := 0, 0
	for _, o := range r.Checks {
		resultWidth, nameWidth = max(resultWidth, len(o.Result)), max(nameWidth, len(o.Check))
	}
	advised := map[string]bool{}
	for _, o := range r.Checks {
		var where text.Span
		if len(o.Nodes) > 0 && o.Result == Pass {
			where = text.Dim(" (%s)", text.Count(len(o.Nodes), "node"))
		} else if len(o.Nodes) > 0 {
			where = text.Bold(" (on %s)", strings.Join(Abridge(o.Nodes), ", "))
		}
		p.Line(resultStyles[o.Result]("%-*s  ", resultWidth, o.Result), text.Bold("%-*s  ", nameWidth, o.Check),
			text.Plain("%s", o.Finding), where)
		// One cause, such as missing credentials, stops many checks: advise once.
		if o.Result == Pass || o.Result == CouldNotCheck && advised[o.Fix] {
			continue
		}
		advised[o.Fix] = true
		indent := text.Plain("%*s", resultWidth+2, "")
		for _, detail := range Abridge(o.Details) {
			p.Line(indent, text.Plain("- %s", detail))
		}
		p.Line(indent, text.Dim("Consequence: "), text.Plain("%s", o.Consequence))
		p.Line(indent, text.Dim("Fix: "), text.Plain("%s", o.Fix))
	}
	p.Line()
	p.Line(text.Plain("%d passed, %d warned, %d failed, %d could not check",
		r.Count(Pass), r.Count(Warn), r.Count(Fail), r.Count(CouldNotCheck)))
}
