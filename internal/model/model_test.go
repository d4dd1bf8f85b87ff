package model_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	mt "github.com/sluice/sluice/internal/model/modeltest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

var here = model.Viewpoint{Family: ipfamily.IPv4, NodeName: "here", Zone: "a"}

// lastBytes writes 10.0.0.1 and 10.0.0.2 as "1 2".
func lastBytes(set []netip.AddrPort) string {
	var words []string
	for _, e := range set {
		words = append(words, fmt.Sprint(e.Addr().As4()[3]))
	}
	return strings.Join(words, " ")
}

func TestEndpointSets(t *testing.T) {
	causes := map[string]liveness.Cause{
		"": liveness.FailsProbes, "dead": liveness.Dead, "refusing": liveness.Refusing, "silent": liveness.Silent,
	}
	for _, c := range []struct{ name, endpoints, ejected, cluster, local, serving string }{
		{"ready ones", "1 on=here, 2, 3 unready, 4 draining", "", "1 2", "1", "1 2 4"},
		{"draining ones if none is ready", "1 draining zone=b, 2 stopped, 3 unready", "", "1", "", "1"},
		{"local falls back on its own", "1 on=here draining, 2", "", "2", "1", "1 2"},
		{"zone hints", "1 zone=a, 2 zone=b on=here, 3 unready", "", "1", "2", "1 2"},
		{"hints need all", "1 zone=a, 2", "", "1 2", "", "1 2"},
		{"hints need one for here", "1 zone=b, 2 zone=c", "", "1 2", "", "1 2"},
		{"node hints first", "1 zone=a node=x, 2 zone=b node=here", "", "2", "", "1 2"},
		{"then zone hints", "1 zone=a node=x, 2 zone=b node=y", "", "1", "", "1 2"},
		{"the ready copy wins", "1 on=here draining, 1 on=x, 2 unready, 2", "", "1 2", "", "1 2"},
		{"then the local copy", "1 on=x, 1 on=here", "", "1", "1", "1"},
		{"ejection", "1, 2, 3", "2", "1 3", "", "1 3"},
		{"all ejected", "1, 2", "1 2", "1 2", "", "1 2"},
		{"all ejected, with local ones", "1 on=here, 2 on=here, 3", "1 2 3", "1 2 3", "1 2", "1 2 3"},
		{"ejection leaves the zone", "1 zone=a, 2 zone=b", "1", "2", "", "2"},
		{"all local ones ejected", "1 on=here, 2, 3", "1 3", "2", "1", "1 2"},
		{"a draining one is no fall-back", "1, 2 draining", "1", "1", "", "1 2"},
		{"nor is a local one", "1 on=here, 2 on=here draining, 3", "1=dead", "3", "1", "1 2 3"},
		{"the only one stays", "1", "1=dead", "1", "", "1"},
		{"two thirds may be dead", "1, 2, 3", "1=dead 2=refusing", "3", "", "3"},
		{"and no more", "1, 2, 3, 4", "1=refusing 2=dead 3=dead", "1 4", "", "1 4"},
		{"half may be silent", "1, 2, 3, 4", "1=silent 2=silent 3=silent", "3 4", "", "3 4"},
		{"with the dead ones", "1, 2, 3", "1=silent 2=dead", "1 3", "", "1 3"},
	} {
		endpoints := strings.Split("10.0.0."+strings.ReplaceAll(c.endpoints, ", ", ",10.0.0."), ",")
		for range 2 {
			slices.Reverse(endpoints)
			p := mt.Entry(mt.Service("web", "10.96.0.1"), mt.Slice("web", endpoints...)).
				Resolve(here, func(_ model.Protocol, e netip.AddrPort) liveness.Ejection {
					for _, word := range strings.Fields(c.ejected) {
						if number, cause, _ := strings.Cut(word, "="); number == lastBytes([]netip.AddrPort{e}) {
							return liveness.Ejection{Cause: causes[cause]}
						}
					}
					return liveness.Ejection{}
				}).Ports[0]
			got, want := [3]string{lastBytes(p.Cluster), lastBytes(p.Local), lastBytes(p.Serving)}, [3]string{
				c.cluster, c.local, c.serving,
			}
			if got != want {
				t.Errorf("%s: cluster, local and serving are %q, want %q", c.name, got, want)
			}
		}
	}
}

func TestOnlyEndpointsNamedForThisNodeAreLocal(t *testing.T) {
	slice := mt.Slice("web", "10.0.0.1 on=here", "10.0.0.2", "10.0.0.3 on=x", "10.0.0.200 on=x")
	r := mt.Entry(mt.Service("web", "10.96.0.1"), slice).Resolve(here, nil)
	if got := lastBytes(r.Ports[0].Local); got != "1" || r.LocalReady != 1 {
		t.Errorf("local %q, of which %d ready", got, r.LocalReady)
	}
}

func TestOddInput(t *testing.T) {
	service := mt.Service("web", "010.096.0.1", func(s *corev1.Service) {
		s.Spec.Type = corev1.ServiceTypeLoadBalancer
		s.Spec.ExternalIPs = []string{"::ffff:192.0.2.7", "192.0.2.7", "bad", "0.0.0.0", "fe80::1%eth0"}
		s.Spec.LoadBalancerSourceRanges = []string{" 010.1.2.3/8 ", "::ffff:192.0.2.0/120", "2001:db8::/32", "bad"}
		s.Spec.Ports = []corev1.ServicePort{
			{Port: 80}, {Port: 81}, {Name: "big", Port: 65616}, {Name: "odd", Port: 1, Protocol: "ICMP"},
		}
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
			{IP: "192.0.2.8"}, {IP: "192.0.2.9", IPMode: new(corev1.LoadBalancerIPModeProxy)}, {Hostname: "lb"},
		}
	})
	slice := mt.Slice("web", "010.0.0.1", "::ffff:10.0.0.2", "nonsense")
	slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{},
		discoveryv1.Endpoint{Addresses: []string{"fd00::1", "10.0.0.9"}})
	slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Port: new(int32(1))},
		discoveryv1.EndpointPort{Name: new("")}, slice.Ports[0])
	r := mt.Entry(service, slice).Resolve(here, nil)
	got := fmt.Sprint(r.ClusterIP, r.ExternalIPs, r.LoadBalancerIPs, r.SourceRanges, len(r.Ports), r.Ports[0].Cluster)
	want := "10.96.0.1 [192.0.2.7] [192.0.2.8] [10.0.0.0/8 192.0.2.0/24] 1 [10.0.0.1:8080 10.0.0.2:8080]"
	if got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestServicesWithoutRules(t *testing.T) {
	for name, edit := range map[string]func(*corev1.Service){
		"headless":      func(s *corev1.Service) { s.Spec.ClusterIPs = []string{"None"} },
		"no address":    func(s *corev1.Service) { s.Spec.ClusterIPs = nil },
		"external name": func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeExternalName },
		"another proxy": func(s *corev1.Service) { s.Labels = map[string]string{model.LabelProxyName: ""} },
		"other family":  func(s *corev1.Service) { s.Spec.ClusterIPs = []string{"fd00::1"} },
	} {
		if r := mt.Entry(mt.Service("web", "10.96.0.1", edit)).Resolve(here, nil); r != nil {
			t.Errorf("%s: got %+v", name, r)
		}
	}
}

func TestStoreReportsOnlyRealChanges(t *testing.T) {
	store := model.NewStore()
	a, b := mt.Service("a", "10.96.0.1"), mt.Service("b", "10.96.0.2 fd00::2")
	moved := mt.Slice("b", "10.0.0.1")
	moved.Name = "a"
	for i, step := range []struct {
		update *model.Update
		want   string
	}{
		{mt.List([]*corev1.Service{a, b}, mt.Slice("a", "10.0.0.1")),
			"[{ns/a [IPv4] false 0} {ns/b [IPv4 IPv6] false 0} {ns/a [IPv4] true 0}] true"},
		{mt.List([]*corev1.Service{a, b}, mt.Slice("a", "10.0.0.1")), "[] false"},
		{mt.List([]*corev1.Service{a}, moved),
			"[{ns/b [IPv4 IPv6] false 0} {ns/a [IPv4] true 0} {ns/b [IPv4] true 0}] false"},
	} {
		changes, nodeChanged := store.Apply(step.update)
		var texts []string
		for _, c := range changes {
			texts = append(texts, fmt.Sprintf("{%v %v %t %d}", c.Service, c.Families, c.Endpoints, c.Triggered))
		}
		if got := fmt.Sprintln(texts, nodeChanged); got != step.want+"\n" {
			t.Errorf("step %d: got %swant %s", i, got, step.want)
		}
	}
	if store.Count(ipfamily.IPv4) != 1 || store.Count(ipfamily.IPv6) != 0 || !store.Complete() {
		t.Errorf("%d and %d Services", store.Count(ipfamily.IPv4), store.Count(ipfamily.IPv6))
	}
}
