package doctor

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/internal/ask/checkup"
	"github.com/sluice/sluice/internal/ask/text"
	"github.com/sluice/sluice/test/lab"
)

type resource[T metav1.Object] interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
	Delete(context.Context, string, metav1.DeleteOptions) error
}

// create makes an object that lasts until the test ends, or until it is deleted.
func create[T metav1.Object](t *testing.T, client resource[T], object T) T {
	t.Helper()
	created, err := client.Create(t.Context(), object, metav1.CreateOptions{})
	must(t, err)
	t.Cleanup(func() {
		err := client.Delete(context.Background(), object.GetName(), metav1.DeleteOptions{})
		if !apierrors.IsNotFound(err) {
			must(t, err)
		}
	})
	return created
}

func createService(t *testing.T, service *corev1.Service) *corev1.Service {
	t.Helper()
	return create(t, controlPlane.Client.CoreV1().Services("default"), service)
}

func deleteService(t *testing.T, name string) {
	t.Helper()
	must(t, controlPlane.Client.CoreV1().Services("default").Delete(t.Context(), name, metav1.DeleteOptions{}))
}

func createSlice(t *testing.T, slice *discoveryv1.EndpointSlice) {
	t.Helper()
	create(t, controlPlane.Client.DiscoveryV1().EndpointSlices("default"), slice)
}

// sliceOf returns a slice with one endpoint.
func sliceOf(service *corev1.Service, conditions discoveryv1.EndpointConditions) *discoveryv1.EndpointSlice {
	return lab.Slice(service, lab.IPv4, discoveryv1.Endpoint{Addresses: []string{"10.244.0.2"}, Conditions: conditions})
}

var ready = discoveryv1.EndpointConditions{Ready: new(true)}

func TestEmptyServices(t *testing.T) {
	service := func(name string, kind corev1.ServiceType) *corev1.Service {
		return createService(t, lab.Service("default", name, kind, lab.TCP))
	}
	service("internal", corev1.ServiceTypeClusterIP)
	foreign := lab.Service("default", "foreign", corev1.ServiceTypeNodePort, lab.TCP)
	foreign.Labels = map[string]string{"service.kubernetes.io/service-proxy-name": "other"}
	createService(t, foreign)
	createSlice(t, sliceOf(service("ready", corev1.ServiceTypeNodePort), ready))
	createSlice(t, sliceOf(service("draining", corev1.ServiceTypeNodePort),
		discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}))
	expect(t, examine(t, "service-endpoints"), Pass)

	service("empty", corev1.ServiceTypeLoadBalancer)
	createSlice(t,
		sliceOf(service("starting", corev1.ServiceTypeNodePort), discoveryv1.EndpointConditions{Ready: new(false)}))
	deleteService(t, "ready")
	service("ready", corev1.ServiceTypeNodePort) // The slice is its predecessor's.
	outcome := examine(t, "service-endpoints")
	expect(t, outcome, Warn, "3 NodePort or LoadBalancer Services")
	expectDetails(t, outcome, "default/empty (LoadBalancer): no endpoints", "default/ready (NodePort): no endpoints",
		"default/starting (NodePort): 1 endpoint, none ready")
}

func TestFinalizers(t *testing.T) {
	service := lab.Service("default", "stuck", corev1.ServiceTypeLoadBalancer, lab.TCP)
	service.Finalizers = []string{"service.kubernetes.io/load-balancer-cleanup"}
	createService(t, service)
	later := func(e *exam) { e.now = func() time.Time { return time.Now().Add(time.Hour) } }
	expect(t, examine(t, "service-finalizers", later), Pass)

	deleteService(t, "stuck")
	expect(t, examine(t, "service-finalizers"), Pass)
	outcome := examine(t, "service-finalizers", later)
	expect(t, outcome, Warn, "default/stuck: deleted 1h", "waits for service.kubernetes.io/load-balancer-cleanup")
	applyFix(t, outcome, "kubectl", kubectl(t), "NAMESPACE", "default", "NAME", "stuck")
	expect(t, examine(t, "service-finalizers", later), Pass)
}

func TestOrphanedSlices(t *testing.T) {
	headless := lab.Service("default", "headless", corev1.ServiceTypeClusterIP, lab.TCP)
	headless.Spec.ClusterIP = corev1.ClusterIPNone
	again := lab.Service("default", "again", corev1.ServiceTypeClusterIP, lab.TCP)
	for _, service := range []*corev1.Service{headless, again} {
		createSlice(t, sliceOf(createService(t, service), ready))
	}
	byHand := lab.Service("default", "by-hand", corev1.ServiceTypeClusterIP, lab.TCP)
	createService(t, byHand)
	createSlice(t, sliceOf(byHand, ready)) // It has no owner.
	unlabelled := sliceOf(byHand, ready)
	unlabelled.Name, unlabelled.Labels = "unlabelled", nil
	createSlice(t, unlabelled)
	expect(t, examine(t, "orphaned-slices"), Pass)

	deleteService(t, "again")
	createService(t, again)
	deleteService(t, "by-hand")
	outcome := examine(t, "orphaned-slices")
	expect(t, outcome, Warn)
	expectDetails(t, outcome, "default/again-ipv4: belongs to an earlier Service default/again",
		"default/by-hand-ipv4: there is no Service default/by-hand")
}

func TestLongListsAreReadWholeAndShownInPart(t *testing.T) {
	const moreThanAPage = 510
	for i := range moreThanAPage {
		createSlice(t,
			sliceOf(lab.Service("default", fmt.Sprint("gone-", i), corev1.ServiceTypeClusterIP, lab.TCP), ready))
	}
	outcome := examine(t, "orphaned-slices")
	expect(t, outcome, Warn, "510 EndpointSlices")
	if len(outcome.Details) != moreThanAPage {
		t.Errorf("got %d lines of details, want %d", len(outcome.Details), moreThanAPage)
	}
	var printed strings.Builder
	Report{Checks: []Outcome{outcome}}.Print(text.NewPrinter(&printed))
	got := printed.String()
	if strings.Count(got, "there is no Service") != checkup.MaxDetails || !strings.Contains(got, "and 490 more") {
		t.Errorf("want %d details and a count of the rest in:\n%s", checkup.MaxDetails, got)
	}
}
