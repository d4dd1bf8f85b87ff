package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

const maxSuggestions = 3

// alternatives returns what a target that names no frontend may have meant.
func (n Node) alternatives(target string, miss report.Frontend) []string {
	switch {
	case miss.Service != "":
		return n.portsOf(model.ParseName(miss.Service))
	case chainTarget.MatchString(target) && miss.Family == "":
		return n.similarChains(strings.ToUpper(target))
	}
	return n.otherPorts(miss.Address)
}

// portsOf returns a target for each of a Service's ports that has rules.
func (n Node) portsOf(name model.Name) []string {
	var targets []string
	for i := range n.Families {
		for _, claim := range rules.Claims(n.Families[i].Rules.Get(name).Current) {
			if claim.Kind == rules.ClusterIP {
				targets = append(targets, name.String()+":"+cmp.Or(claim.Port.Name, strconv.Itoa(int(claim.Port.Port))))
			}
		}
	}
	slices.Sort(targets)
	return slices.Compact(targets)
}

func (n Node) similarChains(name string) []string {
	var similar []string
	for i := range n.Families {
		for chain := range n.Families[i].Rules.Chains() {
			if oneSlipApart(name, chain.Name) {
				similar = append(similar, chain.Name)
			}
		}
	}
	slices.Sort(similar)
	similar = slices.Compact(similar)
	return similar[:min(len(similar), maxSuggestions)]
}

// oneSlipApart reports whether a and b differ in at most two adjacent letters.
// Unlike an edit distance, it is cheap enough to try on every chain under a lock.
func oneSlipApart(a, b string) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return max(len(a), len(b)) <= 2
}

// otherPorts is for a target with the right address, and the wrong port or protocol.
func (n Node) otherPorts(addr netip.Addr) []string {
	if !addr.IsValid() {
		return nil
	}
	var targets []string
	found := n.search(func(_ *Family, f rules.Frontend) bool { return f.Addr == addr })
	for _, m := range found[:min(len(found), maxSuggestions)] {
		targets = append(targets, m.frontend.String())
	}
	return targets
}

// Suggest adds to an answer that found nothing the Service names, given as
// namespace/name, that are closest to its target.
func Suggest(answer *report.Explanation, names func() []string) {
	parts := serviceTarget.FindStringSubmatch(normalize(strings.ToLower(answer.Target)))
	if first := answer.Frontends[0]; parts == nil || first.Verdict != report.NotAService || first.Service != "" || first.Port != 0 || first.Address.IsValid() {
		return
	}
	namespace, name := parts[1], parts[2]
	limit := max(2, len(name)/3)
	type scored struct {
		name     string
		distance int
	}
	var near []scored
	for _, candidate := range names() {
		itsNamespace, itsName, _ := strings.Cut(candidate, "/")
		if len(itsName) > len(name)+limit || len(itsName) < len(name)-limit {
			continue
		}
		distance := levenshtein.ComputeDistance(name, itsName)
		if distance <= limit && namespace != "" {
			// The right name in another namespace is a likely mistake too.
			distance += min(levenshtein.ComputeDistance(namespace, itsNamespace), limit)
		}
		if distance <= limit {
			near = append(near, scored{candidate, distance})
		}
	}
	slices.SortFunc(near, func(a, b scored) int { return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(a.name, b.name)) })
	for _, s := range near[:min(len(near), maxSuggestions)] {
		answer.Suggestions = append(answer.Suggestions, s.name)
	}
}
