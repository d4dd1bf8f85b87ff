package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/sluice/sluice/internal/report"
	"github.com/sluice/sluice/internal/rules"
)

const maxSuggestions = 3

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
