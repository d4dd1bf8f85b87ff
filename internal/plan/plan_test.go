package plan_test

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestASnapshotStaysAsItWas(t *testing.T) {
	web := mt.Entry(mt.Service("web", "10.96.0.1"), mt.Slice("web", "10.0.0.1")).
		Resolve(model.Viewpoint{Family: ipfamily.IPv4}, nil)
	frontend := plan.Frontend{Addr: web.ClusterIP, Port: 80, Protocol: model.TCP}
	p := plan.New(plan.Node{})
	p.Set(web.Service.Name, web)
	before := p.Snapshot()
	p.Set(web.Service.Name, nil)

	if claim, ok := before.Winner(frontend); !ok || claim.Resolved != web || before.Counts().Endpoints != 1 {
		t.Errorf("the snapshot has %+v and %+v", claim, before.Counts())
	}
	if _, ok := p.Winner(frontend); ok || p.Counts() != (plan.Counts{}) {
		t.Errorf("the plan still has %v, and counts %+v", frontend, p.Counts())
	}
	if touched := p.Touched(); !slices.Equal(touched, []plan.Frontend{frontend}) || len(p.Touched()) > 0 {
		t.Errorf("touched %v", touched)
	}
}
