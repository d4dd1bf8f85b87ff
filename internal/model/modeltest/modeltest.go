// Package modeltest builds API objects for tests, all in the namespace "ns".
package modeltest

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/sluice/sluice/internal/model"
)

// Namespace holds every object.
const Namespace = "ns"

// Service returns a ClusterIP Service with TCP port 80, after the edits.
func Service(name, clusterIP string, edits ...func(*corev1.Service)) *corev1.Service {
	s := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name, UID: types.UID(name)},
		Spec:       corev1.ServiceSpec{ClusterIPs: strings.Fields(clusterIP), Ports: []corev1.ServicePort{{Port: 80}}},
	}
	for _, edit := range edits {
		edit(s)
	}
	return s
}

// Slice returns a slice for TCP port 8080, named after its Service.
//
// Each endpoint is an address followed by words: "unready", "draining" (serving
// and terminating), "stopped" (only terminating), "on=NODE", "zone=HINT" and
// "node=HINT".
func Slice(service string, endpoints ...string) *discoveryv1.EndpointSlice {
	s := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: Namespace, Name: service, Labels: map[string]string{discoveryv1.LabelServiceName: service},
		},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new(""), Port: new(int32(8080))}},
	}
	for _, text := range endpoints {
		words := strings.Fields(text)
		if addr, _ := model.ParseAddr(words[0]); addr.Is6() {
			s.AddressType, s.Name = discoveryv1.AddressTypeIPv6, service+"-v6"
		}
		s.Endpoints = append(s.Endpoints, endpoint(words))
	}
	return s
}

func endpoint(words []string) discoveryv1.Endpoint {
	e := discoveryv1.Endpoint{Addresses: words[:1], Hints: &discoveryv1.EndpointHints{}}
	for _, word := range words[1:] {
		switch key, value, _ := strings.Cut(word, "="); key {
		case "on":
			e.NodeName = &value
		case "zone":
			e.Hints.ForZones = append(e.Hints.ForZones, discoveryv1.ForZone{Name: value})
		case "node":
			e.Hints.ForNodes = append(e.Hints.ForNodes, discoveryv1.ForNode{Name: value})
		case "unready", "draining", "stopped":
			e.Conditions = discoveryv1.EndpointConditions{
				Ready: new(false), Serving: new(key == "draining"), Terminating: new(key != "unready"),
			}
		default:
			panic("unknown word " + word)
		}
	}
	return e
}

// OwnedBy makes the Service with that UID the slice's controller.
func OwnedBy(uid types.UID, s *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	s.OwnerReferences = []metav1.OwnerReference{{
		APIVersion: "v1", Kind: "Service", Name: s.Labels[discoveryv1.LabelServiceName], UID: uid,
		Controller: new(true),
	}}
	return s
}

// Node returns the Node "here" in zone "a", with addresses and pod CIDRs.
func Node() *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "here", Labels: map[string]string{corev1.LabelTopologyZone: "a"}},
		Spec:       corev1.NodeSpec{PodCIDRs: []string{"10.244.1.0/24", "fd00:244:1::/64"}},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: "192.0.2.1"}, {Type: corev1.NodeInternalIP, Address: "2001:db8::1"},
		}},
	}
}

// List returns a complete list of the objects, with Node.
func List(services []*corev1.Service, endpointSlices ...*discoveryv1.EndpointSlice) *model.Update {
	u := &model.Update{}
	u.ReplaceServices()
	u.ReplaceEndpointSlices()
	u.SetNode(Node())
	for _, s := range services {
		u.SetService(s)
	}
	for _, s := range endpointSlices {
		u.SetEndpointSlice(s)
	}
	return u
}

// Entry returns a Service with its slices, as a Store would.
func Entry(service *corev1.Service, endpointSlices ...*discoveryv1.EndpointSlice) model.Entry {
	store := model.NewStore()
	store.Apply(List([]*corev1.Service{service}, endpointSlices...))
	return store.Entry(model.Name{Namespace: service.Namespace, Name: service.Name})
}
