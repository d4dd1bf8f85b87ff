package lab

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// The ports of the objects built here.
const (
	ServicePort int32 = 80
	TargetPort  int32 = 8080
)

// Object returns the API object that a kubelet would register for the node.
func (n *Node) Object() *corev1.Node {
	node := &corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{corev1.LabelHostname: n.Name}},
	}
	for _, family := range Families {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, n.PodCIDRs[family].String())
		node.Status.Addresses = append(node.Status.Addresses,
			corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: n.IPs[family].String()})
	}
	node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	return node
}

// Service returns a dual-stack Service that maps ServicePort to TargetPort for
// each protocol, in a port named after it: "tcp", "udp".
func Service(namespace, name string, kind corev1.ServiceType, protocols ...corev1.Protocol) *corev1.Service {
	service := &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       corev1.ServiceSpec{Type: kind, IPFamilyPolicy: new(corev1.IPFamilyPolicyRequireDualStack)},
	}
	for _, protocol := range protocols {
		service.Spec.Ports = append(service.Spec.Ports, corev1.ServicePort{
			Name: strings.ToLower(string(protocol)), Protocol: protocol,
			Port: ServicePort, TargetPort: intstr.FromInt32(TargetPort),
		})
	}
	return service
}

// Slice returns a Service's EndpointSlice for one family, named "SERVICE-ipv4"
// or "SERVICE-ipv6". The Service owns it, if that has a UID.
func Slice(service *corev1.Service, family Family, endpoints ...discoveryv1.Endpoint) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: service.Namespace, Name: service.Name + "-" + strings.ToLower(string(family)),
			Labels: map[string]string{discoveryv1.LabelServiceName: service.Name},
		},
		AddressType: discoveryv1.AddressType(family),
		Endpoints:   endpoints,
	}
	if service.UID != "" {
		slice.OwnerReferences = []metav1.OwnerReference{
			*metav1.NewControllerRef(service, corev1.SchemeGroupVersion.WithKind("Service")),
		}
	}
	for _, port := range service.Spec.Ports {
		slice.Ports = append(slice.Ports,
			discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.TargetPort.IntVal})
	}
	return slice
}

// Endpoint returns the pod as a ready endpoint.
func (p *Pod) Endpoint(family Family) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{
		Addresses:  []string{p.IPs[family].String()},
		NodeName:   new(p.Node.Name),
		TargetRef:  &corev1.ObjectReference{Kind: "Pod", Name: p.Name},
		Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
	}
}
