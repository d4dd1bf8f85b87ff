package layout

import (
	"slices"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// ownerOf returns the first of the frontends that the port of f wins: its
// ClusterIP, unless another Service has that too.
func ownerOf(p *plan.Plan, f plan.Frontend, claim plan.Claim) plan.Frontend {
	if claim.Kind == plan.ClusterIP {
		return f
	}
	alone := *claim.Resolved
	alone.Ports = []model.Port{*claim.Port}
	for candidate := range plan.Claims(&alone) {
		if winner, _ := p.Winner(candidate); winner.Port == claim.Port {
			return candidate
		}
	}
	return f
}

// contestants returns the Services between which a frontend passes from one plan
// to another. That may give the rest of their frontends another owner.
func contestants(touched []plan.Frontend, plans []*plan.Plan) map[*model.Resolved]bool {
	services := map[*model.Resolved]bool{}
	for _, f := range touched {
		for i := 1; i < len(plans); i++ {
			before, was := plans[i-1].Winner(f)
			after, is := plans[i].Winner(f)
			if was && is && before.Service.Name != after.Service.Name {
				services[before.Resolved], services[after.Resolved] = true, true
			}
		}
	}
	return services
}

// pick adds a list to the route, and returns the verdict that leads to it by way
// of the prelude, which may be nil. Calls with one role must have the same prelude.
func (r *route) pick(role string, s scope, prelude func() []ruleset.Rule) string {
	if len(s.of(r.claim.Port)) == 0 {
		return ruleset.Dropped
	}
	l := r.newList(role, s)
	r.Chains, r.lists = append(r.Chains, l.chains()...), append(r.lists, l)
	r.use(l)
	// Other kinds of frontend come to the same list, and so the prelude must stand apart.
	if prelude != nil && r.claim.External(r.claim.Port) {
		r.gate(role, func() []ruleset.Rule { return append(prelude(), ruleset.Goto(l.name)) })
		return r.verdict
	}
	l.prelude = prelude
	return l.name
}

// holdLists gives the owner's route the elements of all of the port's lists.
func (r *route) holdLists() {
	switch {
	case !r.claim.External(r.claim.Port):
		r.held = r.lists
	case r.frontend == r.owner:
		for _, s := range scopesOf(r.claim.Resolved, r.claim.Port) {
			l := r.newList("", s)
			r.held = append(r.held, l)
			r.use(l)
		}
	}
}

func (r *route) use(l *list) {
	for _, set := range l.sets() {
		if !slices.Contains(r.Sets, set) {
			r.Sets = append(r.Sets, set)
		}
	}
}
