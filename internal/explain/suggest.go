package explain

import (
	"cmp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/sluice/sluice/internal/report"
)

// Suggest adds to an answer that found nothing the Service names, given as
// namespace/name, that are closest to its target.
func Suggest(answer *report.Explanation, names func() []string) {
	const most = 3
	parts := serviceTarget.FindStringSubmatch(strings.ToLower(answer.Target))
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
	for _, s := range near[:min(len(near), most)] {
		answer.Suggestions = append(answer.Suggestions, s.name)
	}
}
