package dataset

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// What a Service made with kubectl and a slice made by the controller carry as managed fields.
const (
	serviceFields = `{"f:metadata":{"f:labels":{".":{},"f:app":{}}},` +
		`"f:spec":{"f:internalTrafficPolicy":{},"f:ports":{".":{},` +
		`"k:{\"port\":8080,\"protocol\":\"TCP\"}":` +
		`{".":{},"f:name":{},"f:port":{},"f:protocol":{},"f:targetPort":{}}},` +
		`"f:selector":{},"f:sessionAffinity":{},"f:type":{}}}`
	sliceFields = `{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:annotations":{".":{},` +
		`"f:endpoints.kubernetes.io/last-change-trigger-time":{}},"f:generateName":{},"f:labels":{".":{},"f:app":{},` +
		`"f:endpointslice.kubernetes.io/managed-by":{},"f:kubernetes.io/service-name":{}}},"f:ports":{}}`
)

var created = metav1.NewTime(time.Date(2025, time.January, 1, 0, 0, 0, 0, time.UTC))

func uid(name string) types.UID {
	h := sha256.Sum256([]byte(name))
	return types.UID(fmt.Sprintf("%x-%x-%x-%x-%x", h[:4], h[4:6], h[6:8], h[8:10], h[10:16]))
}

func zone(node int) string { return fmt.Sprintf("region-1%c", 'a'+rune(node%3)) }

func meta(namespace, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name, UID: uid(name), CreationTimestamp: created}
}

func managedBy(manager, apiVersion, fields string) []metav1.ManagedFieldsEntry {
	return []metav1.ManagedFieldsEntry{{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, APIVersion: apiVersion,
		Time: &created, FieldsType: "FieldsV1", FieldsV1: metav1.NewFieldsV1(fields),
	}}
}

func (s *Service) ports() []corev1.ServicePort {
	ports := []corev1.ServicePort{{Name: "tcp", Protocol: corev1.ProtocolTCP, Port: Port,
		TargetPort: intstr.FromInt32(Port)}}
	if s.UDP {
		ports = append(ports, corev1.ServicePort{
			Name: "udp", Protocol: corev1.ProtocolUDP, Port: Port, TargetPort: intstr.FromInt32(Port),
		})
	}
	for i := range int32(s.MorePorts) {
		ports = append(ports,
			corev1.ServicePort{Name: fmt.Sprint("more-", i), Protocol: corev1.ProtocolTCP, Port: Port + 1 + i})
	}
	ports[0].NodePort = s.NodePort
	return ports
}

// Object is the Service as the API server stores it.
func (s *Service) Object() *corev1.Service {
	o := &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: meta(s.Namespace, s.Name),
		Spec: corev1.ServiceSpec{
			Type:                  corev1.ServiceTypeClusterIP,
			Selector:              map[string]string{"app": s.Name},
			ClusterIP:             s.IP.String(),
			ClusterIPs:            []string{s.IP.String()},
			IPFamilies:            []corev1.IPFamily{corev1.IPv4Protocol},
			IPFamilyPolicy:        new(corev1.IPFamilyPolicySingleStack),
			InternalTrafficPolicy: new(corev1.ServiceInternalTrafficPolicyCluster),
			SessionAffinity:       corev1.ServiceAffinityNone,
			Ports:                 s.ports(),
		},
	}
	if s.NodePort != 0 {
		o.Spec.Type = corev1.ServiceTypeNodePort
	}
	if s.Affinity {
		o.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
	}
	o.Labels = map[string]string{"app": s.Name}
	o.ManagedFields = managedBy("kubectl-create", o.APIVersion, serviceFields)
	return o
}

// Object is the slice as the EndpointSlice controller writes it.
func (s *Slice) Object() *discoveryv1.EndpointSlice {
	service := s.Service
	o := &discoveryv1.EndpointSlice{
		TypeMeta:    metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
		ObjectMeta:  meta(service.Namespace, s.Name),
		AddressType: discoveryv1.AddressTypeIPv4,
	}
	o.GenerateName = service.Name + "-"
	o.Generation = 1
	o.Labels = map[string]string{
		"app":                        service.Name,
		discoveryv1.LabelServiceName: service.Name,
		discoveryv1.LabelManagedBy:   "endpointslice-controller.k8s.io",
	}
	o.Annotations = map[string]string{corev1.EndpointsLastChangeTriggerTime: created.Format(time.RFC3339)}
	o.OwnerReferences = []metav1.OwnerReference{{
		APIVersion: "v1", Kind: "Service", Name: service.Name, UID: service.UID,
		Controller: new(true), BlockOwnerDeletion: new(true),
	}}
	o.ManagedFields = managedBy("kube-controller-manager", o.APIVersion, sliceFields)
	for _, p := range service.ports() {
		o.Ports = append(o.Ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &p.Port})
	}
	for _, address := range s.Endpoints {
		o.Endpoints = append(o.Endpoints, service.endpoint(address))
	}
	return o
}

func (s *Service) endpoint(address netip.Addr) discoveryv1.Endpoint {
	node := nodeOf(address)
	pod := fmt.Sprintf("%s-7d9c5b6f48-%06x", s.Name, number(address)&0xffffff)
	return discoveryv1.Endpoint{
		Addresses:  []string{address.String()},
		Conditions: discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		NodeName:   new(fmt.Sprintf("node-%04d", node)),
		Zone:       new(zone(node)),
		TargetRef:  &corev1.ObjectReference{Kind: "Pod", Namespace: s.Namespace, Name: pod, UID: uid(pod)},
	}
}

// ipAddress is the allocator's record of the ClusterIP. Without it, the API
// server would create one for each Service before it reports ready.
func (s *Service) ipAddress() *networkingv1.IPAddress {
	o := &networkingv1.IPAddress{
		TypeMeta:   metav1.TypeMeta{APIVersion: "networking.k8s.io/v1", Kind: "IPAddress"},
		ObjectMeta: meta("", s.IP.String()),
		Spec: networkingv1.IPAddressSpec{
			ParentRef: &networkingv1.ParentReference{Resource: "services", Namespace: s.Namespace, Name: s.Name},
		},
	}
	o.Labels = map[string]string{
		networkingv1.LabelIPAddressFamily: string(corev1.IPv4Protocol),
		networkingv1.LabelManagedBy:       "ipallocator.k8s.io",
	}
	return o
}

func namespace(name string) *corev1.Namespace {
	return &corev1.Namespace{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Namespace"},
		ObjectMeta: meta("", name),
		Status:     corev1.NamespaceStatus{Phase: corev1.NamespaceActive},
	}
}

// Node is the Node object of LocalNode.
func Node(address netip.Addr) *corev1.Node {
	podCIDR := netip.PrefixFrom(PodRange.Addr(), 24).String()
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: LocalNode, Labels: map[string]string{corev1.LabelTopologyZone: zone(0)}},
		Spec:       corev1.NodeSpec{PodCIDR: podCIDR, PodCIDRs: []string{podCIDR}},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeInternalIP,
			Address: address.String()}}},
	}
}
