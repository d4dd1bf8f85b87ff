package proxier

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/report"
)

// reportConflicts logs each new conflict once.
func (f *family) reportConflicts(ctx context.Context) {
	conflicts := map[rules.Frontend]report.Conflict{}
	for frontend := range f.rules.Contested() {
		winner, _ := f.rules.Winner(frontend)
		c := report.Conflict{Frontend: frontend.String(), Winner: winner.Service.Name.String()}
		for _, loser := range f.rules.Losers(frontend) {
			c.Losers = append(c.Losers, loser.String())
		}
		if conflicts[frontend] = c; !reflect.DeepEqual(c, f.conflicts[frontend]) {
			klog.FromContext(ctx).Error(nil, "Conflict: several Services claim one address and port", "frontend", c.Frontend, "winner", c.Winner, "losers", c.Losers)
		}
	}
	f.conflicts = conflicts
	list := slices.SortedFunc(maps.Values(conflicts), func(a, b report.Conflict) int { return strings.Compare(a.Frontend, b.Frontend) })
	f.share(func(s *shared) { s.conflicts = list })
}
