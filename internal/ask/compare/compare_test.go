package compare

import (
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/model"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/serving"
)

func TestEveryRowIsInTheManual(t *testing.T) {
	page, err := os.ReadFile("../../../docs/differences.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range slices.Concat(slices.Collect(maps.Values(rows))...) {
		if !strings.Contains(string(page), "\n| "+row.area+" |") {
			t.Errorf("docs/differences.md has no row %q", row.area)
		}
	}
}

// A Service that never rests is always a few changes ahead of kube-proxy.
func TestAnyStateOfTheRunAgrees(t *testing.T) {
	planner, err := plan.NewPlanner(serving.Options{NodeName: "here"})
	if err != nil {
		t.Fatal(err)
	}
	c := &cluster{planner: planner, store: model.NewStore()}
	c.plans = map[ipfamily.Family]*history{
		ipfamily.IPv4: {planner.Plan(c.store.Snapshot, ipfamily.IPv4, nil), map[plan.Frontend][]*plan.Plan{}},
	}
	for _, endpoint := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.3"} {
		var u model.Update
		u.SetService(mt.Service("web", "10.96.0.1"))
		u.SetEndpointSlice(mt.Slice("web", endpoint))
		c.apply(&u)
	}
	f := plan.Frontend{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80, Protocol: model.TCP}
	newest := c.newest(ipfamily.IPv4)
	port := newest.Verdict(plan.Connection{Frontend: f}).Endpoints[0].Port()
	for endpoint, agrees := range map[string]bool{
		"10.0.0.1": true, "10.0.0.2": true, "10.0.0.3": true, "10.0.0.4": false,
	} {
		rules := &ipvsRules{
			node:    &newest.Node,
			servers: map[plan.Frontend][]netip.AddrPort{f: {netip.AddrPortFrom(netip.MustParseAddr(endpoint), port)}},
		}
		differences, err := judge(rules, plan.ModeIPVS, c.plansOf(ipfamily.IPv4, f), f)
		if err != nil || (len(differences) == 0) != agrees || !agrees && !differences[0].Changing {
			t.Errorf("with %s in the kernel: got %+v, %v", endpoint, differences, err)
		}
	}
}
