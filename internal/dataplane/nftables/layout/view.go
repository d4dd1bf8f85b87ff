package layout

import (
	"bufio"
	"fmt"
	"io"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// View shows the table of a plan that no longer changes. It is a dataplane.Preview.
type View struct {
	Layout *Layout
	Plan   *plan.Plan
}

// Path lists the rules that a connection meets, and its element of a top-level
// map as a rule of the chain "@" and that map's name. Of a run of draws it shows
// the first, or the one that a hashed client ends at.
func (v View) Path(conn plan.Connection) (path dataplane.Path, err error) {
	verdict, r := v.Plan.Verdict(conn), v.Layout.route(v.Plan, conn.Frontend)
	if r == nil || verdict.Action == plan.Ignore {
		return dataplane.Path{Stop: verdict.Action}, nil
	}
	base := map[string][]report.Rule{}
	for _, chain := range v.Layout.base(&v.Plan.Node).Chains {
		base[chain.Name] = listed(chain)
	}
	lookUps := slices.Concat(base[services], base[serviceCheck], base[nodePortCheck])
	at := slices.IndexFunc(lookUps, func(rule report.Rule) bool { return strings.Contains(rule.Text, "@"+r.top.Name) })
	path.Rules = []report.Rule{lookUps[at], {
		Table: Table, Chain: "@" + r.top.Name, Index: 1,
		Text: r.top.Format(ruleset.Element{Key: r.key, Value: r.verdict}),
	}}
	if verdict.Reason == plan.SourceNotAllowed {
		r.gates = r.gates[:2] // The port's gate, and the Service's ranges.
	}
	for _, gate := range r.gates {
		path.Rules = append(path.Rules, listed(gate)...)
	}
	switch verdict.Action {
	case plan.Reject:
		path.Rules = append(path.Rules, base[rejectChain]...)
	case plan.Forward:
		l := r.lists[0]
		if verdict.LocalOnly {
			l = r.lists[len(r.lists)-1]
		}
		l.follow(conn.From.Addr, &path)
		if verdict.Masquerade {
			path.Rules = append(path.Rules, base[masquerading][1:]...)
		}
	}
	return path, nil
}

func (l *list) follow(client netip.Addr, path *dataplane.Path) {
	rules, opening, drawn := listed(ruleset.Chain{Name: l.name, Rules: l.rules}), len(l.opening()), 0
	if l.scheduler == model.SourceHash && client.IsValid() {
		var endpoint netip.AddrPort
		endpoint, drawn = l.hashed(client)
		path.Shares = map[netip.AddrPort]float64{endpoint: 1}
	}
	var turn []report.Rule
	if l.scheduler == model.RoundRobin {
		turn = listed(l.turnChain())
	}
	if l.sticky == nil {
		path.Rules = slices.Concat(path.Rules, rules[:opening], rules[opening+drawn:][:1], turn)
		return
	}
	// The way of a new client, up to the first attempt to send it.
	draws := listed(ruleset.Chain{Name: l.sticky.name("draw"), Rules: l.sticky.drawRules})
	end := len(rules) - len(l.sticky.fallback())
	path.Rules = slices.Concat(path.Rules, rules[:opening+1], draws[drawn:][:1+len(turn)], turn, rules[opening+1:end])
}

func listed(chain ruleset.Chain) (rules []report.Rule) {
	for i, rule := range chain.Rules() {
		rules = append(rules, report.Rule{Table: Table, Chain: chain.Name, Index: i + 1, Text: rule.Text})
	}
	return rules
}

// chains yields each chain once, after those that it leads to.
func (v View) chains() iter.Seq[ruleset.Chain] {
	return func(yield func(ruleset.Chain) bool) {
		seen := map[string]bool{}
		for _, part := range v.Layout.Parts(v.Plan) {
			for _, chain := range part.Chains {
				if !seen[chain.Name] && !yield(chain) {
					return
				}
				seen[chain.Name] = true
			}
		}
	}
}

// ChainNames yields the name of every chain.
func (v View) ChainNames() iter.Seq[string] {
	return func(yield func(string) bool) {
		for chain := range v.chains() {
			if !yield(chain.Name) {
				return
			}
		}
	}
}

// Chain looks a chain up by name.
func (v View) Chain(name string) (dataplane.Chain, bool) {
	if !MayHave(name) {
		return dataplane.Chain{}, false
	}
	if owner, ok := ownerIn(name); ok {
		return v.portChain(owner, name)
	}
	for chain := range v.chains() {
		if chain.Name == name {
			return dataplane.Chain{Rules: listed(chain)}, true
		}
	}
	return dataplane.Chain{}, false
}

// portChain looks for a chain among those of all frontends of the owner's port.
func (v View) portChain(owner plan.Frontend, name string) (dataplane.Chain, bool) {
	winner, _ := v.Plan.Winner(owner)
	for f, claim := range plan.Claims(winner.Resolved) {
		if claim.Port != winner.Port {
			continue
		}
		if slices.ContainsFunc(v.Layout.Part(v.Plan, f).Chains, func(c ruleset.Chain) bool { return c.Name == name }) {
			return dataplane.Chain{Service: claim.Service.Name, Port: claim.Port.ServicePort}, true
		}
	}
	return dataplane.Chain{}, false
}

// Render writes the table as input for "nft -f". Loading it replaces any table of that name.
func (v View) Render(w io.Writer) error {
	elements := map[string][]string{}
	for _, part := range v.Layout.Parts(v.Plan) {
		for _, set := range part.Sets {
			texts := elements[set.Name]
			part.Elements(set, func(e ruleset.Element) { texts = append(texts, set.Format(e)) })
			elements[set.Name] = texts
		}
	}
	out := bufio.NewWriter(w)
	block := func(head string, lines []string) {
		fmt.Fprintf(out, "\t%s {\n\t\t%s\n\t}\n", head, strings.Join(lines, "\n\t\t"))
	}
	fmt.Fprintf(out, "add %[1]s\ndelete %[1]s\n%[1]s {\n", "table "+v.Layout.ip.Word+" "+Table)
	for _, name := range slices.Sorted(maps.Keys(elements)) {
		set, word := v.Layout.Set(name), "set "
		if set.IsMap() {
			word = "map "
		}
		lines := set.Declaration()
		if len(elements[name]) > 0 {
			lines = append(lines, "elements = {", "\t"+strings.Join(elements[name], ",\n\t\t\t"), "}")
		}
		block(word+name, lines)
	}
	for chain := range v.chains() {
		var lines []string
		if chain.Hook != (ruleset.Hook{}) {
			lines = append(lines, chain.Hook.String())
		}
		for _, rule := range chain.Rules() {
			lines = append(lines, rule.Text)
		}
		block("chain "+chain.Name, lines)
	}
	fmt.Fprintln(out, "}")
	return out.Flush()
}
