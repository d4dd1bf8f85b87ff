package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

func TestWithoutRecentAServiceWorksWithoutAffinity(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), affinity(3600))
		dir := w.TempDir()
		w.wrapBoth(dir, `sed 's/-m recent/-m nosuchmatch/' | "$real" "$@"; exit`)
		w.startWrapped(dir)

		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.awaitLog(`lacks an iptables extension.*recent.*without ClientIP affinity`)
		w.expectSeries("sluice_degraded_features", 2)
		w.expectSeries("sluice_restore_failures_total", 0)
	})
}

func TestServicesThatClaimOneAddressAndPort(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		// The names sort against the ages, which are kept in whole seconds.
		older := w.service("z-older", ready(w.a1), withExternalIPs)
		time.Sleep(time.Until(older.CreationTimestamp.Add(time.Second)))
		w.service("newer", ready(w.b1), withExternalIPs)
		owner := w.service("owner", nil)
		w.update(older, func(s *corev1.Service) {
			s.Spec.ExternalIPs = append(s.Spec.ExternalIPs, owner.Spec.ClusterIPs...)
		})
		w.start()

		w.expect(w.client, clusterIP(owner), refused)
		w.expect(w.outside, external, masqueradedTo(w.a1))
		w.awaitLog(`Conflict: several Services claim.*203\.0\.113\.2.*winner="\w+/z-older".*/newer`)
		w.expectSeries("sluice_conflicts", 8) // Two addresses, families and protocols.

		w.setEndpoints(older)
		w.settle()
		w.expect(w.outside, external, masqueradedTo(w.b1))
		w.setEndpoints(older, w.a1.Endpoint)
		w.settle()
		w.expect(w.outside, external, masqueradedTo(w.a1))

		load := w.newLoad()
		load.connect(w.outside, external.over(lab.TCP))
		load.run()
		w.remove(older)
		w.settle()
		load.expectOnly(lab.Served)
		w.expect(w.outside, external, masqueradedTo(w.b1))
		w.expectSeries("sluice_conflicts", 0)
	})
}

// unchecked is Services and slices that no API server has validated.
type unchecked struct {
	services []corev1.Service
	slices   []discoveryv1.EndpointSlice
}

// add makes a Service that b1 serves, and lets spoil change it and its slices.
func (u *unchecked) add(
	w *world, namespace, name string, spoil func(*corev1.Service, []*discoveryv1.EndpointSlice),
) target {
	service := lab.Service(namespace, name, corev1.ServiceTypeLoadBalancer, lab.TCP, lab.UDP)
	number := 10 + len(u.services)
	service.Spec.ClusterIPs = []string{fmt.Sprint("10.96.0.", number), fmt.Sprint("fd00:10:96::", number)}
	to := clusterIP(service)
	four, six := sliceOf(service, lab.IPv4, w.b1.Endpoint), sliceOf(service, lab.IPv6, w.b1.Endpoint)
	spoil(service, []*discoveryv1.EndpointSlice{four, six})
	u.services, u.slices = append(u.services, *service), append(u.slices, *four, *six)
	return to
}

func (u *unchecked) answer(out http.ResponseWriter, r *http.Request) bool {
	version := metav1.ListMeta{ResourceVersion: "1"}
	var list metav1.ListInterface
	switch path.Base(r.URL.Path) {
	case "services":
		list = &corev1.ServiceList{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceList"}, ListMeta: version, Items: u.services,
		}
	case "endpointslices":
		list = &discoveryv1.EndpointSliceList{
			TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSliceList"}, ListMeta: version,
			Items: u.slices,
		}
	default:
		return false
	}
	out.Header().Set("Content-Type", "application/json")
	if r.URL.Query().Has("watch") {
		_ = http.NewResponseController(out).Flush() // It fails only if the proxy has left.
		<-r.Context().Done()
	} else {
		_ = json.NewEncoder(out).Encode(list) // Likewise.
	}
	return true
}

func TestOddObjectsAreServedAndInjectNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const injection = "x\" -j RETURN\n-N INJECTED\n-A INJECTED -m comment --comment \"\\"
		var objects unchecked
		long := strings.Repeat("x", 63)
		served := []target{
			objects.add(w, long, long, func(s *corev1.Service, slices []*discoveryv1.EndpointSlice) {
				renamePorts(s, slices, long[3:])
			}),
			objects.add(w, "default", "spellings", func(s *corev1.Service, slices []*discoveryv1.EndpointSlice) {
				s.Spec.ClusterIPs[0] = "::ffff:" + s.Spec.ClusterIPs[0]
				s.Spec.ExternalIPs = []string{"203.000.113.002", "2001:0DB8:1:0::2"}
				slices[0].Endpoints = []discoveryv1.Endpoint{
					{Addresses: []string{"::ffff:10.244.1.2"}}, {Addresses: []string{"010.244.001.002"}}, {},
				}
			}),
			objects.add(w, "default", "ports", func(s *corev1.Service, slices []*discoveryv1.EndpointSlice) {
				s.Spec.Ports = append(s.Spec.Ports, s.Spec.Ports[0], corev1.ServicePort{},
					corev1.ServicePort{Name: "huge", Port: 70000})
				for _, slice := range slices {
					slice.Ports = append(slice.Ports, slice.Ports[0], discoveryv1.EndpointPort{},
						discoveryv1.EndpointPort{Name: new("tcp")})
				}
			}),
			objects.add(w, injection, injection, func(s *corev1.Service, slices []*discoveryv1.EndpointSlice) {
				renamePorts(s, slices, injection)
				s.Spec.Ports = append(s.Spec.Ports, corev1.ServicePort{Port: 81, Protocol: injection})
				s.Spec.ExternalIPs = []string{"203.0.113.9 " + injection, "2001:db8:1::9%" + injection}
				s.Spec.LoadBalancerSourceRanges = []string{"192.0.2.0/24", "192.0.2.0/24 " + injection}
				s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
					{IP: "203.0.113.1"}, {IP: injection, Hostname: injection},
				}
				for _, slice := range slices {
					slice.Endpoints[0].NodeName = new(injection)
					slice.Endpoints = append(slice.Endpoints,
						discoveryv1.Endpoint{Addresses: []string{"fd00::1%" + injection}})
				}
			}),
		}
		options := w.options()
		options.Kubeconfig = w.frontAPI(objects.answer)
		w.startOn(w.a, options)

		for _, to := range served {
			w.expect(w.client, to, servedBy(w.b1))
		}
		w.expect(w.outside, external, masqueradedTo(w.b1))
		w.expectSeries("sluice_restore_failures_total", 0)
		w.awaitNoRules(`^(:|-A )INJECTED`)
	})
}

func renamePorts(service *corev1.Service, slices []*discoveryv1.EndpointSlice, prefix string) {
	for i := range service.Spec.Ports {
		service.Spec.Ports[i].Name = prefix + service.Spec.Ports[i].Name
		for _, slice := range slices {
			slice.Ports[i].Name = new(service.Spec.Ports[i].Name)
		}
	}
}
