package effects

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/sluice/sluice/internal/host/localroute"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// routedNode is a node in the ipvs mode, whose Services are known by number.
type routedNode struct {
	testing.TB
	plan  *plan.Plan
	local localAddresses
}

func newRoutedNode(t testing.TB, family ipfamily.Family, services int) *routedNode {
	policy := plan.Policy{Family: family, Behavior: plan.BehaviorOf(plan.ModeIPVS)}
	n := &routedNode{t, plan.New(plan.Node{Policy: policy}), localAddresses{family: family}}
	t.Cleanup(func() {
		n.local.close()
		if err := localroute.EndLease(family); err != nil {
			t.Error(err)
		}
	})
	for i := range services {
		n.set(i, 80, 443)
	}
	n.commit()
	return n
}

func (n *routedNode) address(i int) netip.Addr {
	if n.local.family == ipfamily.IPv6 {
		return netip.MustParseAddr(fmt.Sprintf("fd00:10:96::%x", i))
	}
	return netip.AddrFrom4([4]byte{10, 96, byte(i >> 8), byte(i)})
}

// set deletes a Service that is given no port.
func (n *routedNode) set(i int, ports ...uint16) {
	name := model.Name{Name: fmt.Sprint(i)}
	r := &model.Resolved{Service: &model.Service{Name: name}, ClusterIP: n.address(i)}
	for _, port := range ports {
		r.Ports = append(r.Ports, model.Port{ServicePort: model.ServicePort{Protocol: model.TCP, Port: port}})
	}
	if len(ports) == 0 {
		r = nil
	}
	n.plan.Set(name, r)
}

func (n *routedNode) commit() { n.local.follow(n.Context(), n.plan, n.plan.Touched()) }

func (n *routedNode) expectRoutes(want int) {
	n.Helper()
	if routes, err := localroute.List(n.local.family, localroute.Leased); len(routes) != want {
		n.Errorf("there are %d routes (%v), want %d", len(routes), err, want)
	}
}

func TestARouteGoesBeforeTheLastPortOfItsAddress(t *testing.T) {
	const services = 10000
	for _, family := range ipfamily.All() {
		n := newRoutedNode(t, family, services)
		n.expectRoutes(services)
		http := plan.Frontend{Addr: n.address(1), Port: 80, Protocol: model.TCP}
		https := plan.Frontend{Addr: n.address(1), Port: 443, Protocol: model.TCP}
		n.local.leave(n.plan, []plan.Frontend{http})
		n.expectRoutes(services)
		n.local.leave(n.plan, []plan.Frontend{http, https})
		n.expectRoutes(services - 1)
		n.set(1, 8080)
		n.commit()
		n.expectRoutes(services)
	}
}

// The time should not grow with the number of Services.
func BenchmarkAnAddressComesAndGoes(b *testing.B) {
	for _, family := range ipfamily.All() {
		for _, services := range []int{100, 10000} {
			b.Run(fmt.Sprint(family, "/", services), func(b *testing.B) {
				n := newRoutedNode(b, family, services)
				for b.Loop() {
					n.set(services, 80)
					n.commit()
					n.set(services)
					n.commit()
				}
			})
		}
	}
}
