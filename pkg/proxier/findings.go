package proxier

import (
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// conflicts lists a plan's contested frontends, and logs those that are not known.
func conflicts(logger klog.Logger, p *plan.Plan, known []report.Conflict) (list []report.Conflict) {
	byFrontend := func(a, b report.Conflict) int { return strings.Compare(a.Frontend, b.Frontend) }
	for _, frontend := range p.Contested() {
		winner, _ := p.Winner(frontend)
		c := report.Conflict{Frontend: frontend.String(), Winner: winner.Service.Name.String()}
		for _, loser := range p.Losers(frontend) {
			c.Losers = append(c.Losers, loser.String())
		}
		if i, found := slices.BinarySearchFunc(known, c, byFrontend); !found || !reflect.DeepEqual(c, known[i]) {
			logger.Error(nil, "Conflict: several Services claim one address and port", "frontend", c.Frontend,
				"winner", c.Winner, "losers", c.Losers)
		}
		list = append(list, c)
	}
	slices.SortFunc(list, byFrontend)
	return list
}

// closed is conflicts for the load balancers that admit nobody in a plan's family.
func closed(logger klog.Logger, p *plan.Plan, known []report.Closed) (list []report.Closed) {
	old := sets.New(known...)
	for _, name := range p.Closed() {
		c := report.Closed{Service: name.String(), Family: string(p.Node.Family)}
		list = append(list, c)
		if !old.Has(c) {
			logger.Error(nil,
				"A load balancer admits nobody in this IP family: add a range of it to loadBalancerSourceRanges",
				"service", c.Service)
		}
	}
	return list
}
