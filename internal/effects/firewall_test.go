package effects

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestAServiceThatGoesBeforeTheFirstCommitLeavesTheFirewall(t *testing.T) {
	early, empty := plan.New(plan.Node{}), plan.New(plan.Node{})
	web := modeltest.Entry(modeltest.Service("web", "10.96.0.1")).Resolve(model.Viewpoint{Family: ipfamily.IPv4}, nil)
	early.Set(web.Service.Name, web)
	f := NewFirewall(nil, 0)
	for _, step := range []struct {
		plan *plan.Plan
		want *model.Resolved
	}{{early, web}, {empty, nil}} {
		f.Replace(step.plan.Snapshot())
		want := []reconciler.Service{{Name: web.Service.Name, Resolved: step.want}}
		if got := f.Take().Services; !slices.Equal(got, want) {
			t.Errorf("the firewall is to write %v, want %v", got, want)
		}
	}
}
