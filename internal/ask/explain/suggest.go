package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

const maxSuggestions = 3

// alternatives returns what a target that names no frontend may have meant.
func (n Node) alternatives(target string, miss report.Frontend) []string {
	switch {
	case miss.Service != "":
		return n.portsOf(model.ParseName(miss.Service))
	case miss.Address.IsValid():
		return n.otherPorts(miss.Address)
	case miss.Port != 0, miss.Family != "":
		return nil
	case chainTarget.MatchString(target):
		return n.similarChains(strings.ToUpper(target))
	}
	return n.similarServices(normalize(strings.ToLower(target)))
}

// portsOf returns a target for each of a Service's ports that has rules.
func (n Node) portsOf(name model.Name) []string {
	var targets []string
	for i := range n.Families {
		for _, claim := range plan.Claims(n.Families[i].Plan.Service(name)) {
			if claim.Kind == plan.ClusterIP {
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
		for chain := range n.Families[i].Rules.ChainNames() {
			if oneSlipApart(name, chain) {
				similar = append(similar, chain)
			}
		}
	}
	slices.Sort(similar)
	similar = slices.Compact(similar)
	return similar[:min(len(similar), maxSuggestions)]
}

// oneSlipApart reports whether a and b differ in at most two adjacent letters.
// Unlike an edit distance, it is cheap enough to try on every chain.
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
	var targets []string
	found := n.findAddress(addr)
	for _, m := range found[:min(len(found), maxSuggestions)] {
		targets = append(targets, m.frontend.String())
	}
	return targets
}

// similarServices returns the Service names that are closest to a target.
func (n Node) similarServices(target string) (names []string) {
	parts := serviceTarget.FindStringSubmatch(target)
	if parts == nil {
		return nil
	}
	namespace, name := parts[1], parts[2]
	limit := max(2, len(name)/3)
	type scored struct {
		name     string
		distance int
	}
	var near []scored
	for candidate := range n.Objects.Names() {
		itsNamespace, itsName := candidate.Namespace, candidate.Name
		if len(itsName) > len(name)+limit || len(itsName) < len(name)-limit {
			continue
		}
		distance := levenshtein.ComputeDistance(name, itsName)
		if distance <= limit && namespace != "" {
			// The right name in another namespace is a likely mistake too.
			distance += min(levenshtein.ComputeDistance(namespace, itsNamespace), limit)
		}
		if distance <= limit {
			near = append(near, scored{candidate.String(), distance})
		}
	}
	slices.SortFunc(near, func(a, b scored) int {
		return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(a.name, b.name))
	})
	for _, s := range near[:min(len(near), maxSuggestions)] {
		names = append(names, s.name)
	}
	return names
}
