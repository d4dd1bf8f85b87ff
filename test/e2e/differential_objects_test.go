package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

// ownZone is node a's zone.
const ownZone = "east"

// A design describes a Service with its slices. Any values make valid objects:
// what does not go with the Service's type is left out.
type design struct {
	Type                         corev1.ServiceType
	Families                     []lab.Family
	Ports                        []string // of "tcp", "udp" and "second"
	InternalLocal, ExternalLocal bool
	Affinity                     bool
	ExternalIPs                  string // "", "own", "node" or "balancer"
	IngressMode                  corev1.LoadBalancerIPMode
	SourceRanges                 []string
	Endpoints                    []endpointDesign
}

type endpointDesign struct {
	Host       string // a pod, or with "node-" a node's own network
	State      string
	Zone, Node string // hints
	Nameless   bool   // it has no nodeName
	Slices     []int
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// mutations each draw one aspect of a design anew.
var mutations = []func(*rand.Rand, *design){
	func(r *rand.Rand, d *design) {
		d.Type = pick(r, corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer,
			corev1.ServiceTypeLoadBalancer)
	},
	func(r *rand.Rand, d *design) {
		d.Ports = strings.Fields(pick(r, "tcp", "udp", "tcp udp", "tcp udp", "tcp second"))
	},
	func(r *rand.Rand, d *design) { d.InternalLocal = r.IntN(3) == 0 },
	func(r *rand.Rand, d *design) { d.ExternalLocal = r.IntN(2) == 0 },
	func(r *rand.Rand, d *design) { d.Affinity = r.IntN(4) == 0 },
	func(r *rand.Rand, d *design) { d.ExternalIPs = pick(r, "", "", "own", "own", "node", "balancer") },
	func(r *rand.Rand, d *design) {
		d.IngressMode = pick(r, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeVIP,
			corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
	},
	func(r *rand.Rand, d *design) {
		d.SourceRanges = strings.Fields(pick(r, "", "", "192.0.2.100/32 2001:db8::100/128", "192.0.2.0/24",
			"192.0.2.10/32 2001:db8::10/128",
			"10.244.0.0/24 fd00:10:244::/48", "0.0.0.0/0 2001:db8:9::/48"))
	},
	drawEndpoints, drawEndpoints, dropEndpoint, changeState,
}

func drawEndpoints(r *rand.Rand, d *design) {
	hosts := []string{"a1", "a2", "b1", "b2", "node-a", "node-b"}
	hints := pick(r, "", "", "zone", "node", "zone node")
	d.Endpoints = nil
	for _, i := range r.Perm(len(hosts))[:pick(r, 0, 1, 2, 2, 3, 3, 4, 5)] {
		e := endpointDesign{
			Host: hosts[i], State: drawState(r), Nameless: r.IntN(10) == 0,
			Slices: pick(r, []int{0}, []int{0}, []int{1}, []int{0, 1}),
		}
		if strings.Contains(hints, "zone") && r.IntN(10) > 0 {
			e.Zone = pick(r, ownZone, "west")
		}
		if strings.Contains(hints, "node") && r.IntN(10) > 0 {
			e.Node = pick(r, "a", "b")
		}
		d.Endpoints = append(d.Endpoints, e)
	}
}

func drawState(r *rand.Rand) string {
	return pick(r, "ready", "ready", "ready", "ready", "unstated", "unready", "draining", "draining", "stopped")
}

func dropEndpoint(_ *rand.Rand, d *design) { d.Endpoints = d.Endpoints[min(1, len(d.Endpoints)):] }

func changeState(r *rand.Rand, d *design) {
	if len(d.Endpoints) > 0 {
		d.Endpoints[r.IntN(len(d.Endpoints))].State = drawState(r)
	}
}

func randomDesign(r *rand.Rand) design {
	d := design{Families: pick(r, lab.Families, lab.Families, []lab.Family{lab.IPv6, lab.IPv4}, []lab.Family{lab.IPv4},
		[]lab.Family{lab.IPv6})}
	for _, mutate := range mutations[:len(mutations)-2] { // The last two only edit endpoints.
		mutate(r, &d)
	}
	return d
}

// exposedDesign has every kind of frontend, and a ready endpoint on each host.
func exposedDesign(ports string, externalLocal bool, hosts ...string) design {
	d := design{
		Type: corev1.ServiceTypeLoadBalancer, Families: lab.Families, Ports: strings.Fields(ports),
		ExternalLocal: externalLocal, ExternalIPs: "own", IngressMode: corev1.LoadBalancerIPModeVIP,
	}
	for _, host := range hosts {
		d.Endpoints = append(d.Endpoints, endpointDesign{Host: host, Slices: []int{0}})
	}
	return d
}

// empty reports whether there is a Service, and no endpoint of it can take connections.
func (d *design) empty() bool {
	return d != nil && !slices.ContainsFunc(d.Endpoints, endpointDesign.usable)
}

func (e endpointDesign) usable() bool { return e.State != "unready" && e.State != "stopped" }

// addresses keeps those of the design's families.
func (d design) addresses(all lab.IPs) lab.IPs {
	ips := lab.IPs{}
	for _, family := range d.Families {
		if ip, ok := all[family]; ok {
			ips[family] = ip
		}
	}
	return ips
}

// spec builds the design's Service. Each number has ports of its own, so that
// Services can share external addresses without a conflict.
func (w *world) spec(d design, number int32) corev1.ServiceSpec {
	spec := corev1.ServiceSpec{Type: d.Type, IPFamilyPolicy: new(corev1.IPFamilyPolicySingleStack)}
	for _, family := range d.Families {
		spec.IPFamilies = append(spec.IPFamilies, corev1.IPFamily(family))
	}
	if len(d.Families) > 1 {
		spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	for _, name := range d.Ports {
		port := corev1.ServicePort{
			Name: name, Protocol: lab.TCP, Port: 1000 + 2*number, TargetPort: intstr.FromInt32(lab.TargetPort),
		}
		switch name {
		case "udp":
			port.Protocol = lab.UDP
		case "second":
			port.Port, port.TargetPort = port.Port+1, intstr.FromInt32(otherPort)
		}
		spec.Ports = append(spec.Ports, port)
	}
	spec.ExternalIPs = map[string]lab.IPs{
		"own": externalIPs, "node": w.a.IPs, "balancer": balancerIPs,
	}[d.ExternalIPs].Strings()
	if d.InternalLocal {
		spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	}
	if d.ExternalLocal && (d.Type != corev1.ServiceTypeClusterIP || d.ExternalIPs != "") {
		spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
	}
	if d.Affinity {
		spec.SessionAffinity = corev1.ServiceAffinityClientIP
	}
	if d.Type == corev1.ServiceTypeLoadBalancer {
		spec.LoadBalancerSourceRanges = d.SourceRanges
	}
	return spec
}

// realize creates or updates the numbered Service and its slices. An update keeps
// the addresses and ports that the API server has allocated.
func (w *world) realize(d design, number int32, exists bool) *corev1.Service {
	w.Helper()
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: w.namespace, Name: fmt.Sprint("s", number)}, Spec: w.spec(d, number),
	}
	var err error
	if exists {
		service, err = w.services().Update(w.Context(), service, metav1.UpdateOptions{})
	} else {
		service, err = w.services().Create(w.Context(), service, metav1.CreateOptions{})
	}
	w.must(err)
	if d.Type == corev1.ServiceTypeLoadBalancer {
		w.setIngress(service, ingress(balancerIPs, d.IngressMode)...)
	}
	for _, family := range lab.Families {
		for i := range 2 {
			slice := lab.Slice(service, family)
			slice.Name += fmt.Sprint("-", i)
			for _, e := range d.Endpoints {
				if slices.Contains(e.Slices, i) {
					slice.Endpoints = append(slice.Endpoints, w.endpoint(e, family))
				}
			}
			w.putSlice(slice)
		}
	}
	return service
}

func (w *world) endpoint(d endpointDesign, family lab.Family) discoveryv1.Endpoint {
	e := map[string]*lab.Pod{
		"a1": w.a1, "a2": w.a2, "b1": w.b1, "b2": w.b2,
		"node-a": {Namespace: w.a.Namespace, Node: w.a}, "node-b": {Namespace: w.b.Namespace, Node: w.b},
	}[d.Host].Endpoint(family)
	switch d.State {
	case "unstated":
		e.Conditions = discoveryv1.EndpointConditions{}
	case "unready":
		notReady(&e)
	case "draining":
		terminating(&e)
	case "stopped":
		terminating(&e)
		notReady(&e)
	}
	if d.Nameless {
		e.NodeName = nil
	}
	e.Hints = &discoveryv1.EndpointHints{}
	if d.Zone != "" {
		e.Hints.ForZones = []discoveryv1.ForZone{{Name: d.Zone}}
	}
	if d.Node != "" {
		e.Hints.ForNodes = []discoveryv1.ForNode{{Name: w.namespace + "-" + d.Node}}
	}
	return e
}
