package e2e

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	discoveryv1client "k8s.io/client-go/kubernetes/typed/discovery/v1"

	"github.com/sluice/sluice/test/lab"
)

// An edit changes a Service.
type edit = func(*corev1.Service)

func asNodePort(s *corev1.Service)     { s.Spec.Type = corev1.ServiceTypeNodePort }
func asLoadBalancer(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeLoadBalancer }

func externalLocal(s *corev1.Service) {
	s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
}

func internalLocal(s *corev1.Service) {
	s.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
}

// A member is an endpoint in either family.
type member func(lab.Family) discoveryv1.Endpoint

// ready returns pods as ready endpoints.
func ready(pods ...*lab.Pod) []member {
	var members []member
	for _, pod := range pods {
		members = append(members, pod.Endpoint)
	}
	return members
}

// as returns a pod as an endpoint that differs from a ready one.
func as(pod *lab.Pod, changes ...func(*discoveryv1.Endpoint)) member {
	return func(family lab.Family) discoveryv1.Endpoint {
		endpoint := pod.Endpoint(family)
		for _, change := range changes {
			change(&endpoint)
		}
		return endpoint
	}
}

func notReady(e *discoveryv1.Endpoint) {
	e.Conditions.Ready, e.Conditions.Serving = new(false), new(false)
}

func terminating(e *discoveryv1.Endpoint) {
	e.Conditions.Ready, e.Conditions.Terminating = new(false), new(true)
}

func (w *world) services() corev1client.ServiceInterface {
	return controlPlane.Client.CoreV1().Services(w.namespace)
}

func (w *world) slices() discoveryv1client.EndpointSliceInterface {
	return controlPlane.Client.DiscoveryV1().EndpointSlices(w.namespace)
}

// service creates a dual-stack ClusterIP Service for TCP and UDP, with its slices.
// Like every helper here, it does not wait for the proxies: settle does.
func (w *world) service(name string, members []member, edits ...edit) *corev1.Service {
	w.Helper()
	service := w.bareService(name, edits...)
	w.setEndpoints(service, members...)
	return service
}

// bareService is service without the slices.
func (w *world) bareService(name string, edits ...edit) *corev1.Service {
	w.Helper()
	service := lab.Service(w.namespace, name, corev1.ServiceTypeClusterIP, lab.TCP, lab.UDP)
	for _, edit := range edits {
		edit(service)
	}
	service, err := w.services().Create(w.Context(), service, metav1.CreateOptions{})
	w.must(err)
	return service
}

// update edits a Service, in the API server and in place.
func (w *world) update(service *corev1.Service, edit edit) {
	w.Helper()
	current, err := w.services().Get(w.Context(), service.Name, metav1.GetOptions{})
	w.must(err)
	edit(current)
	current, err = w.services().Update(w.Context(), current, metav1.UpdateOptions{})
	w.must(err)
	*service = *current
}

// remove deletes a Service. Its slices stay, as no garbage collector runs.
func (w *world) remove(service *corev1.Service) {
	w.Helper()
	w.must(w.services().Delete(w.Context(), service.Name, metav1.DeleteOptions{}))
}

// setEndpoints replaces a Service's slice in each family.
func (w *world) setEndpoints(service *corev1.Service, members ...member) {
	w.Helper()
	for _, family := range lab.Families {
		w.putSlice(sliceOf(service, family, members...))
	}
}

func sliceOf(service *corev1.Service, family lab.Family, members ...member) *discoveryv1.EndpointSlice {
	slice := lab.Slice(service, family)
	for _, member := range members {
		slice.Endpoints = append(slice.Endpoints, member(family))
	}
	return slice
}

func (w *world) putSlice(slice *discoveryv1.EndpointSlice) {
	w.Helper()
	_, err := w.slices().Update(w.Context(), slice, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		_, err = w.slices().Create(w.Context(), slice, metav1.CreateOptions{})
	}
	w.must(err)
}

// setIngress does a load balancer controller's part.
func (w *world) setIngress(service *corev1.Service, ingress ...corev1.LoadBalancerIngress) {
	w.Helper()
	service.Status.LoadBalancer.Ingress = ingress
	current, err := w.services().UpdateStatus(w.Context(), service, metav1.UpdateOptions{})
	w.must(err)
	*service = *current
}

// updateNode edits node a's object, status included.
func (w *world) updateNode(edit func(*corev1.Node)) {
	w.Helper()
	nodes := controlPlane.Client.CoreV1().Nodes()
	node, err := nodes.Get(w.Context(), w.a.Name, metav1.GetOptions{})
	w.must(err)
	edit(node)
	updated, err := nodes.Update(w.Context(), node, metav1.UpdateOptions{})
	w.must(err)
	updated.Status = node.Status
	_, err = nodes.UpdateStatus(w.Context(), updated, metav1.UpdateOptions{})
	w.must(err)
}

// settle returns once the running proxies have applied every earlier change to
// Services and slices, so that no assertion after it needs to retry.
//
// Watches keep their order, so it changes a sentinel Service and its slices, and
// waits until packets show that. Changing them back proves that the write which
// carried the first change has finished, and leaves the rules as they were.
func (w *world) settle() {
	w.Helper()
	if w.sentinel == nil {
		w.sentinel = w.bareService("sentinel", func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[:1] })
	}
	for _, port := range []int32{otherPort, lab.TargetPort} {
		w.update(w.sentinel, func(s *corev1.Service) {
			s.Spec.Ports[0].Port, s.Spec.Ports[0].TargetPort = port, intstr.FromInt32(port)
		})
		w.setEndpoints(w.sentinel, w.b2.Endpoint)
		for node, proxy := range w.proxies {
			if !proxy.Exited() {
				w.awaitSentinel(node, port)
			}
		}
	}
}

func (w *world) awaitSentinel(node *lab.Node, port int32) {
	w.Helper()
	for _, family := range lab.Families {
		request := lab.Request{To: clusterIP(w.sentinel).ips.Port(family, port), Timeout: 20 * time.Millisecond}
		w.eventually(func() error {
			if result := node.Ask(request); int32(result.Endpoint.Port()) != port {
				return fmt.Errorf("%s has not applied the last change: %s was %s", node.Name, request, result)
			}
			return nil
		})
	}
}
