package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/test/lab"
)

func TestAffinityOutlastsChangesOfThePorts(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := ready(w.a1, w.b1, w.b2)
		web := w.service("web", members, affinity(3600))
		w.start()
		crowd, ports := w.newCrowd(clusterIP(web)), web.Spec.Ports
		backends := crowd.visit()

		admin := corev1.ServicePort{Name: "admin", Protocol: lab.TCP, Port: 1, TargetPort: intstr.FromInt32(otherPort)}
		for _, change := range []edit{
			func(s *corev1.Service) { s.Spec.Ports = slices.Concat([]corev1.ServicePort{admin}, ports) },
			func(s *corev1.Service) { s.Spec.Ports = ports },
			asNodePort,
		} {
			w.update(web, change)
			w.setEndpoints(web, members...)
			w.settle()
			crowd.expectStillAt(backends)
		}
		for i, request := range crowd.requests {
			crowd.requests[i].To = w.a.IPs.Port(lab.FamilyOf(request.To.Addr()), nodePort(w.a, web).port)
		}
		crowd.expectStillAt(backends)
	})
}

func TestAShorterAffinityAppliesToKnownClients(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), affinity(3600))
		w.start()
		crowd := w.newCrowd(clusterIP(web))
		backends := crowd.visit()

		for _, seconds := range []int32{7200, 600} {
			w.update(web, affinity(seconds))
			w.settle()
			crowd.expectStillAt(backends)
		}
		w.update(web, affinity(1))
		w.settle()
		time.Sleep(2 * time.Second)
		if slices.Equal(crowd.visit(), backends) {
			w.Error("idle clients kept their endpoints beyond the new timeout")
		}
	})
}

func TestTwoPortsOfOneAddressAreTwoEndpointsForAffinity(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", nil, affinity(3600))
		addSlice := func(port int32) {
			for _, family := range lab.Families {
				slice := sliceOf(web, family, w.b1.Endpoint)
				slice.Name += fmt.Sprint("-", port)
				for i := range slice.Ports {
					slice.Ports[i].Port = &port
				}
				w.putSlice(slice)
			}
		}
		visit := func(requests []lab.Request) (endpoints []netip.AddrPort) {
			for _, request := range requests {
				result := w.outside.Ask(request)
				w.must(result.Err)
				endpoints = append(endpoints, result.Endpoint)
			}
			return endpoints
		}
		addSlice(otherPort)
		w.start()
		requests := w.newCrowd(clusterIP(web)).requests
		early := []lab.Request{requests[0], requests[len(requests)-1]}
		before := visit(early)

		addSlice(lab.TargetPort)
		w.settle()
		if got := visit(early); !slices.Equal(got, before) {
			w.Errorf("clients moved from %v to %v", before, got)
		}
		first := visit(requests)
		if got := slices.Compact(slices.SortedFunc(slices.Values(first), netip.AddrPort.Compare)); len(got) != 4 {
			w.Errorf("clients were spread over %v, want two ports in each family", got)
		}
		if got := visit(requests); !slices.Equal(got, first) {
			w.Errorf("clients moved:\nfrom %v\n  to %v", first, got)
		}
	})
}

// DNAT to the frontend itself changes nothing in a packet, whatever rules have done to it before.
func TestAffinityServesAnEndpointThatIsTheFrontend(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.service("web", ready(w.b1), affinity(3600), func(s *corev1.Service) {
			s.Spec.ExternalIPs = []string{w.b1.IPs[lab.IPv4].String(), w.b1.IPs[lab.IPv6].String()}
			for i := range s.Spec.Ports {
				s.Spec.Ports[i].Port = lab.TargetPort
			}
		})
		w.start()
		for _, request := range at(w.b1.IPs, lab.TargetPort).over(lab.UDP).requests() {
			if result := w.client.Ask(request); result.Backend != w.b1.Name {
				w.Errorf("%s was %s", request, result)
			}
		}
	})
}
