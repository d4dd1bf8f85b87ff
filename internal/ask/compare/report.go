package compare

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/pkg/report"
)

// shown is how many differences, and how many names or endpoints of a list, text shows.
const (
	shownDifferences = 20
	shownNames       = 5
)

// Report is what "sluice compare -o json" prints.
type Report struct {
	Node string `json:"node"`
	// Proxy names kube-proxy's process, Mode its mode, and Rules where its rules were read.
	Proxy string `json:"proxy"`
	Mode  string `json:"mode"`
	Rules string `json:"rules"`
	// Services and Frontends count what was compared.
	Services  int `json:"services"`
	Frontends int `json:"frontends"`
	// Rechecked counts the frontends that differed at first, and then agreed.
	Rechecked   int          `json:"rechecked"`
	Differences []Difference `json:"differences"`
	Affected    []Affected   `json:"affected"`
	// Agree says that there is no Difference, and that all of Affected is Harmless.
	Agree bool `json:"agree"`
	// Warnings are those that Sluice would log about kube-proxy's settings.
	Warnings []string `json:"warnings,omitempty"`
}

// Difference is a frontend at which some clients would be treated differently.
type Difference struct {
	// Service and Kind are empty for a frontend that only kube-proxy's rules have.
	Service string `json:"service,omitempty"`
	Kind    string `json:"kind,omitempty"`
	Family  string `json:"family"`
	// Frontend is written as explain takes it.
	Frontend string `json:"frontend"`
	// Clients are "a pod", "this node", "outside" or an address.
	Clients   []string `json:"clients"`
	KubeProxy Fate     `json:"kubeProxy"`
	Sluice    Fate     `json:"sluice"`
	// Changing says that the Service changed during the run, so kube-proxy may only lag.
	Changing bool `json:"changing,omitempty"`
}

// Fate is what becomes of new connections.
type Fate struct {
	Verdict report.Verdict `json:"verdict"`
	// Endpoints are sorted.
	Endpoints []netip.AddrPort `json:"endpoints,omitempty"`
}

func (f Fate) equal(other Fate) bool {
	return f.Verdict == other.Verdict && slices.Equal(f.Endpoints, other.Endpoints)
}

func forwarded(endpoints []netip.AddrPort) Fate {
	slices.SortFunc(endpoints, netip.AddrPort.Compare)
	return Fate{report.Forwarded, slices.Compact(endpoints)}
}

// Affected is a deliberate difference that applies here.
type Affected struct {
	// Area is the first cell of its row in docs/differences.md.
	Area   string `json:"area"`
	Change string `json:"change"`
	Impact Impact `json:"impact"`
	// Services are those that it touches. A difference of the whole node has none,
	// but Causes: the settings or other programs' rules that make it apply.
	Services []string `json:"services"`
	Causes   []string `json:"causes,omitempty"`
}

// Impact says how much a deliberate difference changes.
type Impact string

// The impacts.
const (
	// Major may cut off connections that work, or admit some that are stopped.
	Major Impact = "major"
	// Minor changes which usable endpoint a connection gets, or how a hopeless one fails.
	Minor Impact = "minor"
	// Harmless changes nothing for a client, but that it gets over a fault sooner.
	Harmless Impact = "harmless"
)

var impacts = []Impact{Major, Minor, Harmless}

// Differs reports whether the swap needs a closer look: a frontend differs, or a Major difference applies.
func (r Report) Differs() bool { return len(r.Differences) > 0 || r.count(Major) > 0 }

func (r Report) count(impact Impact) (n int) {
	for _, a := range r.Affected {
		if a.Impact == impact {
			n++
		}
	}
	return n
}

// Print writes the report for people. Unless all is set, it cuts long lists short.
func (r Report) Print(p *text.Printer, all bool) {
	p.Line(text.Plain("Node "), text.Bold("%s", r.Node),
		text.Plain(": %s in mode %s, with its rules in %s", r.Proxy, r.Mode, r.Rules))
	for _, warning := range r.Warnings {
		p.Line(text.Warn("Warning: "), text.Plain("%s", warning))
	}
	for i, d := range r.Differences {
		p.Line()
		if i == shownDifferences && !all {
			p.Line(text.More(len(r.Differences) - i))
			break
		}
		d.print(p, all)
	}
	if len(r.Affected) > 0 {
		p.Line()
		p.Line(text.Bold("Deliberate differences that touch this cluster"))
	}
	for _, a := range r.Affected {
		a.print(p, all)
	}
	p.Line()
	compared := text.Count(r.Frontends, "frontend") + " of " + text.Count(r.Services, "Service")
	switch {
	case len(r.Differences) > 0:
		p.Line(text.Bad("%s", text.Count(len(r.Differences), "difference")), text.Plain(" in %s.", compared))
	case r.Differs():
		p.Line(text.Bad("%s", text.Count(r.count(Major), "major deliberate difference")),
			text.Plain(" on this node. No other in %s.", compared))
	case !r.Agree:
		p.Line(text.Warn("%s", text.Count(r.count(Minor), "minor deliberate difference")),
			text.Plain(" on this node. No other in %s.", compared))
	default:
		p.Line(text.Good("Sluice and kube-proxy agree"), text.Plain(" on %s.", compared))
	}
}

func (a Affected) print(p *text.Printer, all bool) {
	label := map[Impact]text.Span{Major: text.Bad("major  "), Minor: text.Warn("minor  ")}[a.Impact]
	p.Line(text.Plain("  "), label, text.Plain("%s: %s", strings.ReplaceAll(a.Area, "`", ""), a.Change))
	for _, cause := range a.Causes {
		p.Line(text.Dim("    %s", cause))
	}
	if len(a.Services) > 0 {
		p.Line(text.Dim("    %s", list(a.Services, all)))
	}
}

func (d Difference) print(p *text.Printer, all bool) {
	from := text.Dim("  from %s", strings.Join(d.Clients, ", "))
	if d.Service == "" {
		p.Line(text.Bold("No Service"), text.Plain("  %s", d.Frontend), from)
	} else {
		p.Line(text.Bold("%s", d.Service), text.Plain("  %s %s", d.Kind, d.Frontend), from)
	}
	p.Line(text.Dim("  kube-proxy  "), d.KubeProxy.describe(d.Sluice, all))
	p.Line(text.Dim("  Sluice      "), d.Sluice.describe(d.KubeProxy, all))
	if d.Changing {
		p.Line(text.Dim("  Note        "),
			text.Plain("the Service changed meanwhile, so kube-proxy may only lag: raise --settle"))
	}
}

// describe names the endpoints that the other side lacks.
func (f Fate) describe(other Fate, all bool) text.Span {
	var own []string
	for _, e := range f.Endpoints {
		if _, shared := slices.BinarySearchFunc(other.Endpoints, e, netip.AddrPort.Compare); !shared {
			own = append(own, e.String())
		}
	}
	switch {
	case f.Verdict == report.NotAService:
		return text.Plain("not a Service")
	case f.Verdict != report.Forwarded:
		return text.Plain("%s", f.Verdict)
	case len(own) == 0:
		return text.Plain("forwarded to %s", text.Count(len(f.Endpoints), "endpoint"))
	}
	return text.Plain("forwarded to %s; only here: %s", text.Count(len(f.Endpoints), "endpoint"), list(own, all))
}

func list(names []string, all bool) string {
	if all || len(names) <= shownNames+1 {
		return strings.Join(names, ", ")
	}
	return strings.Join(names[:shownNames], ", ") + " and " + text.Count(len(names)-shownNames, "other")
}
