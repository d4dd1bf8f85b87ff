// Package growth measures how the cost of one Service grows with its size.
//
//	go test ./test/growth -run '^$' -bench . -benchtime 3x
package growth

import (
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/serving"
)

const (
	small, factor = 1000, 10
	// limit is the most that the CPU time may grow.
	limit = 12

	nodeName = "here"
)

var nodeIP = netip.MustParseAddr("192.0.2.10")

// shape is the size of a Service along each axis. Each slice has all the ports, and as many endpoints as the others.
type shape struct{ slices, endpoints, ports, addresses, ranges int }

var axes = []struct {
	name  string
	shape func(n int) shape
}{
	{"slices", func(n int) shape { return shape{n, n, 1, 1, 1} }},
	{"empty-slices", func(n int) shape { return shape{n, 0, 1, 1, 1} }},
	{"endpoints", func(n int) shape { return shape{1, n, 1, 1, 1} }},
	{"ports", func(n int) shape { return shape{1, 2, n, 1, 1} }},
	{"addresses", func(n int) shape { return shape{1, 2, 1, n, 1} }},
	{"ranges", func(n int) shape { return shape{1, 2, 1, 1, n} }},
}

// address returns the nth address of a /8.
func address(network byte, n int) string {
	return netip.AddrFrom4([4]byte{network, byte(n >> 16), byte(n >> 8), byte(n)}).String()
}

// objects makes a load balancer with a Local policy, whose ranges admit the node.
func (s shape) objects() (*corev1.Service, []*discoveryv1.EndpointSlice) {
	service := mt.Service("web", "10.96.0.1")
	spec := &service.Spec
	spec.Type, spec.ExternalTrafficPolicy = corev1.ServiceTypeLoadBalancer, corev1.ServiceExternalTrafficPolicyLocal
	spec.Ports, spec.LoadBalancerSourceRanges = nil, []string{nodeIP.String() + "/32"}
	var ports []discoveryv1.EndpointPort
	for i := range int32(s.ports) {
		spec.Ports = append(spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: 1 + i, NodePort: 30000 + i})
		ports = append(ports, discoveryv1.EndpointPort{Name: new(fmt.Sprint("p", i)), Port: new(1 + i)})
	}
	for i := range s.addresses {
		spec.ExternalIPs = append(spec.ExternalIPs, address(11, i))
		status := &service.Status.LoadBalancer
		status.Ingress = append(status.Ingress, corev1.LoadBalancerIngress{IP: address(12, i)})
	}
	for i := range s.ranges {
		spec.LoadBalancerSourceRanges = append(spec.LoadBalancerSourceRanges, address(13, 2*i)+"/32")
	}
	slices := make([]*discoveryv1.EndpointSlice, s.slices)
	for i := range slices {
		slices[i] = mt.Slice("web")
		slices[i].Name, slices[i].Ports = fmt.Sprint("web-", i), ports
	}
	for i := range s.endpoints {
		slice, node := slices[i%s.slices], []string{nodeName, "there"}[i%2]
		slice.Endpoints = append(slice.Endpoints,
			discoveryv1.Endpoint{Addresses: []string{address(14, i)}, NodeName: &node})
	}
	return service, slices
}

// serve takes the objects one by one, as from a watch, and renders their rules.
func serve(tb testing.TB, choice planes.Choice, service *corev1.Service, slices []*discoveryv1.EndpointSlice) {
	planner, err := plan.NewPlanner(serving.Options{NodeName: nodeName, BindAddress: nodeIP, Mode: choice.Mode})
	if err != nil {
		tb.Fatal(err)
	}
	store, hostPorts := model.NewStore(), model.NewHostPorts(nil)
	apply := func(u *model.Update) model.Snapshot {
		changes, _ := store.Apply(u)
		hostPorts.Follow(store, changes)
		return store.Copy()
	}
	objects := apply(mt.List([]*corev1.Service{service}))
	for _, slice := range slices {
		var u model.Update
		u.SetEndpointSlice(slice)
		objects = apply(&u)
	}
	p := planner.Plan(objects, ipfamily.IPv4, []netip.Addr{nodeIP})
	if err := planes.Offline(choice).Preview(p).Render(io.Discard); err != nil {
		tb.Fatal(err)
	}

	// Then a change, in which the endpoints on this node fail their probes.
	name := model.Name{Namespace: service.Namespace, Name: service.Name}
	old := p.Service(name)
	ejected := func(_ model.Protocol, e netip.AddrPort) (verdict liveness.Ejection) {
		if e.Addr().As4()[3]%2 == 0 {
			verdict.Cause = liveness.FailsProbes
		}
		return verdict
	}
	next := planner.Resolve(objects.Entry(name), p.Node.Viewpoint, ejected)
	plan.LosesEndpoints(old, next)
	reconciler.HeldBack(old, next)
	p.Set(name, next)
}

// cpuTime includes the garbage collector's.
func cpuTime(tb testing.TB, work func()) time.Duration {
	used := func() time.Duration {
		var usage syscall.Rusage
		if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
			tb.Fatal(err)
		}
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	runtime.GC()
	before := used()
	work()
	return used() - before
}

// BenchmarkGrowth reports by what factor the CPU time grows when one axis grows tenfold.
func BenchmarkGrowth(b *testing.B) {
	for _, choice := range []planes.Choice{
		{Mode: plan.ModeIPTables, Dataplane: planes.IPTables},
		{Mode: plan.ModeIPVS, Dataplane: planes.IPTables},
		{Mode: plan.ModeNFTables, Dataplane: planes.NFTables},
	} {
		for _, axis := range axes {
			b.Run(choice.Mode+"/"+axis.name, func(b *testing.B) {
				// cost is that of one Service. The small one is served more often, so that both make as much garbage.
				cost := func(size, times int) time.Duration {
					service, slices := axis.shape(size).objects()
					return cpuTime(b, func() {
						for range times {
							serve(b, choice, service, slices)
						}
					}) / time.Duration(times)
				}
				var before, after time.Duration
				for b.Loop() {
					before, after = before+cost(small, factor), after+cost(small*factor, 1)
				}
				growth := float64(after) / float64(before)
				b.ReportMetric(growth, "growth")
				b.ReportMetric(after.Seconds()*1000/float64(b.N), "large-cpu-ms")
				if growth > limit {
					b.Errorf("the CPU time grew %.1f times, to %v; want at most %d", growth, after/time.Duration(b.N),
						limit)
				}
			})
		}
	}
}
