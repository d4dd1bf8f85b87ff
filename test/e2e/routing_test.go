package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

// Addresses that the outside client routes to node a, and no interface has.
var (
	balancerIPs = lab.ParseIPs("203.0.113.1", "2001:db8:1::1")
	externalIPs = lab.ParseIPs("203.0.113.2", "2001:db8:1::2")

	balancer = at(balancerIPs, lab.ServicePort)
	external = at(externalIPs, lab.ServicePort)
)

func withExternalIPs(s *corev1.Service) { s.Spec.ExternalIPs = externalIPs.Strings() }

func ingress(ips lab.IPs, mode corev1.LoadBalancerIPMode) []corev1.LoadBalancerIngress {
	var entries []corev1.LoadBalancerIngress
	for _, ip := range ips.Strings() {
		entries = append(entries, corev1.LoadBalancerIngress{IP: ip, IPMode: &mode})
	}
	return entries
}

// exposed creates a Service with every kind of frontend: a cluster IP, a
// NodePort, balancer and external.
func (w *world) exposed(members []member, edits ...edit) *corev1.Service {
	w.Helper()
	service := w.service("web", members, append([]edit{asLoadBalancer, withExternalIPs}, edits...)...)
	w.setIngress(service, ingress(balancerIPs, corev1.LoadBalancerIPModeVIP)...)
	return service
}

func (w *world) externalFrontends(service *corev1.Service) []target {
	return []target{nodePort(w.a, service), balancer, external}
}

// places returns one client of each kind: outside, a pod and the node.
func (w *world) places() []*lab.Namespace {
	return []*lab.Namespace{w.outside, w.client, w.a.Namespace}
}

func TestClusterIP(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1))
		w.start()

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.a.Namespace, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expect(w.outside, clusterIP(web), masqueradedTo(w.a1, w.b1))
		w.expect(w.client, at(clusterIP(web).ips, 81), unserved)

		w.setEndpoints(web, ready(w.a2, w.b1, w.b2)...)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.a2, w.b1, w.b2))
	})
}

func TestExternalFrontendsAlwaysMasquerade(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.a1, w.b1))
		w.start()
		w.startOn(w.b, w.options())

		for _, from := range w.places() {
			for _, frontend := range w.externalFrontends(web) {
				w.expect(from, frontend, masqueradedTo(w.a1, w.b1))
			}
		}
		w.expect(w.outside, nodePort(w.b, web), masqueradedTo(w.a1, w.b1))
	})
}

func TestHairpin(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.a2, w.b1))
		w.start()

		// A member that reaches a sibling keeps its address.
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1).and(servedBy(w.a2, w.b1)))
		w.expect(w.a2.Namespace, clusterIP(web), masqueradedTo(w.a2).and(servedBy(w.a1, w.b1)))

		w.setEndpoints(web, as(w.a1, func(e *discoveryv1.Endpoint) { e.NodeName = nil }))
		w.settle()
		w.expect(w.a1.Namespace, clusterIP(web), masqueradedTo(w.a1))
	})
}

func TestMasqueradeAllWithAnotherBit(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1))
		// With the default bit the packets would get no further.
		w.iptables("-t", "mangle", "-A", "POSTROUTING", "-m", "mark", "--mark", "0x4000/0x4000", "-j", "DROP")
		w.start("--masquerade-all", "--iptables-masquerade-bit=3")

		w.expect(w.client, clusterIP(web), masqueradedTo(w.a1, w.b1))
	})
}

func TestBalancerIPsOfModeProxyGetNoRules(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asLoadBalancer)
		w.setIngress(web, append(ingress(balancerIPs, corev1.LoadBalancerIPModeProxy),
			corev1.LoadBalancerIngress{Hostname: "lb.example"})...)
		w.start()
		w.expect(w.client, balancer, unserved)

		w.setIngress(web, ingress(balancerIPs, corev1.LoadBalancerIPModeVIP)...)
		w.settle()
		w.expect(w.client, balancer, masqueradedTo(w.b1))
	})
}

func sourceRanges(ranges ...string) edit {
	return func(s *corev1.Service) { s.Spec.LoadBalancerSourceRanges = ranges }
}

func TestSourceRanges(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.exposed(ready(w.b1), sourceRanges(" 192.0.2.100/32 ", "2001:db8::100/128"))
		w.start()

		w.expect(w.outside, balancer, masqueradedTo(w.b1))
		w.expect(w.client, balancer, dropped)
		w.expect(w.a.Namespace, balancer, dropped)
		w.expect(w.client, nodePort(w.a, web), masqueradedTo(w.b1))
		w.expect(w.client, external, masqueradedTo(w.b1))

		w.update(web, sourceRanges("198.51.100.0/24", "::/0"))
		w.settle()
		w.expect(w.outside, balancer.only(lab.IPv4), dropped)
		w.expect(w.outside, balancer.only(lab.IPv6), masqueradedTo(w.b1))

		w.setEndpoints(web)
		w.settle()
		w.expect(w.outside, balancer, refused)
	})
}

func TestSourceRangeOfTheNodeAdmitsTheBalancerIP(t *testing.T) {
	scenario(t, func(w *world) {
		w.exposed(ready(w.b1), sourceRanges("192.0.2.10/32", "2001:db8::10/128"))
		w.addAddresses(w.a.Namespace, "lo", balancerIPs)
		w.start()

		w.expect(w.a.Namespace, balancer.from(balancerIPs), masqueradedTo(w.b1))
		w.expect(w.outside, balancer, dropped)
	})
}

func (w *world) addAddresses(ns *lab.Namespace, link string, ips lab.IPs) {
	w.Helper()
	for _, ip := range ips {
		w.must(ns.AddAddress(link, netip.PrefixFrom(ip, ip.BitLen())))
	}
}

func TestPortsAreMatchedByName(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.bareService("web", func(s *corev1.Service) {
			s.Spec.Ports = []corev1.ServicePort{
				{Name: "first", Protocol: lab.TCP, Port: 80, TargetPort: intstr.FromInt32(lab.TargetPort)},
				{Name: "second", Protocol: lab.TCP, Port: 81, TargetPort: intstr.FromInt32(otherPort)},
				{Name: "absent", Protocol: lab.TCP, Port: 82, TargetPort: intstr.FromInt32(otherPort)},
			}
		})
		slice := lab.Slice(web, lab.IPv4, w.b1.Endpoint(lab.IPv4))
		slice.Ports = []discoveryv1.EndpointPort{slice.Ports[1], slice.Ports[0]}
		w.putSlice(slice)
		w.start()

		ips := clusterIP(web).only(lab.IPv4).ips
		for port, want := range map[int32]int32{80: lab.TargetPort, 81: otherPort} {
			got := w.client.Ask(lab.Request{To: ips.Port(lab.IPv4, port)})
			if got.Endpoint != w.b1.IPs.Port(lab.IPv4, want) {
				w.Errorf("port %d was %s, want port %d of b1", port, got, want)
			}
		}
		w.expect(w.client, at(ips, 82).over(lab.TCP), refused)
		w.expect(w.client, at(ips, 80).over(lab.UDP), unserved)
	})
}

func TestServicesThatAreNotProxied(t *testing.T) {
	scenario(t, func(w *world) {
		w.service("headless", ready(w.b1), func(s *corev1.Service) { s.Spec.ClusterIP = corev1.ClusterIPNone })
		w.bareService("alias", func(s *corev1.Service) {
			s.Spec = corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "web.example"}
		})
		foreign := w.service("foreign", ready(w.b1), func(s *corev1.Service) {
			s.Labels = map[string]string{"service.kubernetes.io/service-proxy-name": ""}
		})
		w.start()
		w.expect(w.client, clusterIP(foreign), unserved)
		if rules := w.rules(lab.IPv4, "nat").Matching("-j DNAT"); len(rules) > 0 {
			w.Errorf("want no DNAT rule, got:\n%s", rules)
		}

		w.update(foreign, func(s *corev1.Service) { s.Labels = nil })
		w.settle()
		w.expect(w.client, clusterIP(foreign), servedBy(w.b1))
	})
}

// Enough frontends to need several levels of dispatch, by address and by port.
func TestManyFrontendsKeepTheirOwnEndpoints(t *testing.T) {
	scenario(t, func(w *world) {
		pods := []*lab.Pod{w.a1, w.a2, w.b1, w.b2}
		var services []*corev1.Service
		for i := range 40 {
			services = append(services, w.service(fmt.Sprint("web", i), ready(pods[i%4]), asNodePort, withExternalIPs,
				func(s *corev1.Service) {
					s.Spec.Ports[0].Port, s.Spec.Ports[1].Port = int32(1000+37*i), int32(1000+37*i)
				}))
		}
		w.start()

		for i, service := range services {
			for _, frontend := range []target{
				clusterIP(service), nodePort(w.a, service), at(externalIPs, service.Spec.Ports[0].Port),
			} {
				for _, request := range frontend.requests() {
					if got := w.outside.Ask(request); got.Backend != pods[i%4].Name {
						w.Fatalf("%s of %s was %s, want %s", request, service.Name, got, pods[i%4].Name)
					}
				}
			}
		}
	})
}
