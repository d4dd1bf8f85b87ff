package text

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

// explainRows is how many endpoints, and how many rules of a chain, are shown.
const explainRows = 6

// Explanation prints what happens to connections. Unless all is set, it cuts
// long lists short.
func (p *Printer) Explanation(e report.Explanation, all bool) {
	s := p.sheet("  ", explainRows, all)
	withRules := ShowsRules(e, all)
	var previous report.Frontend
	for i, f := range e.Frontends {
		if i > 0 {
			p.Line()
		}
		s.outcome(e.Target, f)
		if !all && sameEndpoints(f, previous) {
			s.line("Endpoints", Plain("as above"))
		} else {
			s.endpoints(f)
		}
		s.rows("Note", mapRows(f.Notes, func(note string) []Span { return []Span{Plain("%s", note)} }))
		if withRules {
			s.path(f.Rules)
		}
		previous = f
	}
	s.footer(e, withRules)
}

// ShowsRules reports whether Explanation prints the rules on the path. Those of
// several frontends would not fit on a screen.
func ShowsRules(e report.Explanation, all bool) bool { return all || len(e.Frontends) == 1 }

func sameEndpoints(a, b report.Frontend) bool {
	return len(a.Endpoints) > 1 && slices.Equal(a.Endpoints, b.Endpoints) && slices.Equal(a.LeftOut, b.LeftOut)
}

// destination writes a frontend as explain takes it.
func destination(f report.Frontend) string {
	if !f.Address.IsValid() {
		return fmt.Sprintf("%d/%s", f.Port, f.Protocol)
	}
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(f.Address, f.Port), f.Protocol)
}

func (s sheet) outcome(target string, f report.Frontend) {
	switch name := strings.TrimSuffix(f.Service+":"+f.PortName, ":"); {
	case f.Kind == "":
		s.Line(Bold("%s", target))
	case f.Address.IsValid():
		s.Line(Bold("%s", name), Plain("  %s %s", f.Kind, destination(f)))
	default:
		s.Line(Bold("%s", name), Plain("  %s %s (%s)", f.Kind, destination(f), f.Family))
	}
	if f.From.Kind != "" {
		s.line("From", client(f.From)...)
	}
	verdict := Bad("%s", f.Verdict)
	switch f.Verdict {
	case report.Forwarded:
		verdict = Good("%s", f.Verdict)
	case report.NotAService:
		verdict = Warn("not a Service")
	}
	if f.Reason == "" {
		s.line("Verdict", verdict)
	} else {
		s.line("Verdict", verdict, Plain(": %s", f.Reason))
	}
	if how := schedulers[f.Scheduler]; how != "" {
		s.line("Scheduler", Plain("%s: %s", f.Scheduler, how))
	}
	if f.AffinitySeconds > 0 {
		s.line("Affinity", Plain("a client keeps its endpoint until it has been idle for %s",
			lapse(time.Duration(f.AffinitySeconds)*time.Second)))
	}
}

// schedulers describes those that are not the usual one, random.
var schedulers = map[string]string{
	"round-robin":      "each endpoint in turn",
	"source-hash":      "the client's address decides, the same on every node",
	"least-connection": "mostly the endpoints with the fewest open connections through this node",
}

func client(c report.Client) []Span {
	kind := map[report.ClientKind]string{
		report.FromPod: "a pod", report.FromNode: "this node", report.FromOutside: "outside",
	}[c.Kind]
	switch {
	case !c.Address.IsValid():
		return []Span{Plain("%s", kind), Dim(" (assumed)")}
	case c.Assumed:
		return []Span{Plain("%s (%s)", c.Address, kind), Dim(", assumed")}
	default:
		return []Span{Plain("%s (%s)", c.Address, kind)}
	}
}

func (s sheet) endpoints(f report.Frontend) {
	// Those that fail their probe come first, so that a cut list still shows them.
	answered := func(e report.Endpoint) bool { return e.Probe.Result == report.Answered }
	failed := slices.DeleteFunc(slices.Clone(f.Endpoints), answered)
	others := slices.DeleteFunc(slices.Clone(f.Endpoints), func(e report.Endpoint) bool { return !answered(e) })
	if len(failed) > 0 && failed[0].Probe.Result != "" {
		s.line("Probe", Bad("%s of %s failed", number(len(failed)), Count(len(f.Endpoints), "endpoint")))
	} else if len(others) > 0 {
		s.line("Probe", Good("every endpoint answered"))
	}
	s.rows("Endpoints", mapRows(append(failed, others...), func(e report.Endpoint) []Span {
		facts := []string{"source kept"}
		if e.Masquerade {
			facts[0] = "masqueraded"
		}
		if e.Local {
			facts = append(facts, "on this node")
		}
		if e.Terminating {
			facts = append(facts, "terminating")
		}
		if e.Why != "" {
			facts = append(facts, e.Why)
		}
		return []Span{
			Plain("%s", e.Address), place(e.Place), Plain("%6s", percent(e.Share)), probeResult(e.Probe),
			Plain("%s", strings.Join(facts, ", ")),
		}
	}))
	s.rows("Left out", mapRows(f.LeftOut, func(e report.LeftOut) []Span {
		return []Span{Plain("%s", e.Address), place(e.Place), Warn("%s", e.Reason)}
	}))
}

func place(p report.Place) Span { return Plain("%s", p.Text()) }

func probeResult(p report.Probe) Span {
	switch {
	case p.Result == report.Answered:
		return Good("answered in %.1fms", 1000*p.Seconds)
	case p.Error != "":
		return Bad("%s (%s)", p.Result, p.Error)
	}
	return Bad("%s", p.Result)
}

func percent(share float64) string {
	if share < 0.01 {
		return fmt.Sprintf("%.2f%%", 100*share)
	}
	return fmt.Sprintf("%.1f%%", 100*share)
}

// comment matches what only repeats the Service's name in a rule.
var comment = regexp.MustCompile(`-m comment --comment (?:"(?:[^"\\]|\\.)*"|\S+) ?`)

// path prints rules under the names of their chains.
func (s sheet) path(rules []report.Rule) {
	if len(rules) == 0 {
		return
	}
	counted := slices.ContainsFunc(rules, func(r report.Rule) bool { return r.Counters != nil })
	rows := [][]Span{{Dim("chain and rule")}}
	if counted {
		rows[0] = []Span{Dim("packets"), rows[0][0]}
	}
	add := func(packets string, text Span) {
		if counted {
			rows = append(rows, []Span{Plain("%7s", packets), text})
		} else {
			rows = append(rows, []Span{text})
		}
	}
	for len(rules) > 0 {
		n := 1
		for n < len(rules) && rules[n].Table == rules[0].Table && rules[n].Chain == rules[0].Chain {
			n++
		}
		add("", Bold("%s %s", rules[0].Table, rules[0].Chain))
		for i, r := range rules[:n] {
			if s.limit > 0 && i == s.limit && n > s.limit+1 {
				add("", More(n-i))
				break
			}
			add(packets(r.Counters), Plain("%3d  %s", r.Index, comment.ReplaceAllString(r.Text, "")))
		}
		rules = rules[n:]
	}
	if !counted {
		rows = rows[1:]
	}
	s.limit = 0
	s.rows("Rules", rows)
}

func packets(c *report.Counters) string {
	if c == nil {
		return "-"
	}
	return number(c.Packets)
}

func (s sheet) footer(e report.Explanation, withRules bool) {
	var lines []Span
	if len(e.Suggestions) > 0 {
		lines = append(lines, Plain("Did you mean %s?", strings.Join(e.Suggestions, " or ")))
	}
	for _, note := range e.Notes {
		lines = append(lines, Plain("Note: %s", note))
	}
	i := slices.IndexFunc(e.Frontends, func(f report.Frontend) bool { return len(f.Rules) > 0 })
	if i >= 0 && !withRules {
		lines = append(lines, Dim("For the rules on the path, add --all, or name one frontend, such as %s",
			strconv.Quote(destination(e.Frontends[i]))))
	}
	if len(lines) > 0 {
		s.Line()
	}
	for _, line := range lines {
		s.Line(line)
	}
}
