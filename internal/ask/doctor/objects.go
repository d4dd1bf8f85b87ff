package doctor

import (
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// service is what the checks keep of a Service. Unlike the proxy, they look at
// every Service, headless and foreign ones too: those own slices and ports.
type service struct {
	name string // namespace/name
	uid  types.UID
	kind corev1.ServiceType
	// exposed marks a NodePort or LoadBalancer Service that this proxy serves.
	exposed       bool
	ipv4, ipv6    bool
	nodePorts     []port
	healthChecked bool // it has a healthCheckNodePort
	// namedTargets are the ports whose targetPort is a name, if the Service selects pods.
	namedTargets []corev1.ServicePort
	deleted      time.Time
	finalizers   []string
}

func newService(s *corev1.Service) service {
	_, foreign := s.Labels["service.kubernetes.io/service-proxy-name"]
	result := service{
		name: s.Namespace + "/" + s.Name,
		uid:  s.UID,
		kind: s.Spec.Type,
		exposed: !foreign &&
			(s.Spec.Type == corev1.ServiceTypeNodePort || s.Spec.Type == corev1.ServiceTypeLoadBalancer),
		finalizers: s.Finalizers,
	}
	if s.DeletionTimestamp != nil {
		result.deleted = s.DeletionTimestamp.Time
	}
	for _, ip := range s.Spec.ClusterIPs {
		result.ipv4, result.ipv6 = result.ipv4 || netutils.IsIPv4String(ip), result.ipv6 || netutils.IsIPv6String(ip)
	}
	for _, p := range s.Spec.Ports {
		if p.TargetPort.Type == intstr.String && len(s.Spec.Selector) > 0 {
			result.namedTargets = append(result.namedTargets, p)
		}
	}
	if !result.exposed {
		return result
	}
	for _, p := range s.Spec.Ports {
		if p.NodePort != 0 {
			result.nodePorts = append(result.nodePorts, port{int(p.NodePort), p.Protocol})
		}
	}
	if s.Spec.HealthCheckNodePort != 0 {
		result.healthChecked = true
		result.nodePorts = append(result.nodePorts, port{int(s.Spec.HealthCheckNodePort), corev1.ProtocolTCP})
	}
	return result
}

// node is what the checks keep of a Node.
type node struct {
	name      string
	addresses []corev1.NodeAddress
}

func newNode(n *corev1.Node) node { return node{n.Name, n.Status.Addresses} }

// endpointSlice is what the checks keep of an EndpointSlice.
type endpointSlice struct {
	name, service string // namespace/name
	// owner is the UID of the Service that owns the slice, if one does.
	owner             types.UID
	endpoints, usable int
	ports             []port
	portNames         []string
}

func newEndpointSlice(s *discoveryv1.EndpointSlice) endpointSlice {
	result := endpointSlice{
		name:      s.Namespace + "/" + s.Name,
		service:   s.Namespace + "/" + s.Labels[discoveryv1.LabelServiceName],
		endpoints: len(s.Endpoints),
	}
	for _, owner := range s.OwnerReferences {
		if owner.APIVersion == "v1" && owner.Kind == "Service" && owner.Name == s.Labels[discoveryv1.LabelServiceName] {
			result.owner = owner.UID
		}
	}
	for _, p := range s.Ports {
		result.portNames = append(result.portNames, ptr.Deref(p.Name, ""))
		result.ports = append(result.ports, port{int(ptr.Deref(p.Port, 0)), ptr.Deref(p.Protocol, corev1.ProtocolTCP)})
	}
	for _, endpoint := range s.Endpoints {
		if takesTraffic(endpoint.Conditions) {
			result.usable++
		}
	}
	return result
}

// predates reports whether the slice was made for an earlier Service of s's name.
func (e endpointSlice) predates(s service) bool {
	return e.owner != "" && e.owner != s.uid
}

func takesTraffic(c discoveryv1.EndpointConditions) bool {
	return ptr.Deref(c.Ready, true) || ptr.Deref(c.Serving, true) && ptr.Deref(c.Terminating, false)
}

// targets returns the addresses to which the slice sends TCP connections.
func targets(s *discoveryv1.EndpointSlice) []netip.AddrPort {
	var result []netip.AddrPort
	for _, endpoint := range s.Endpoints {
		if len(endpoint.Addresses) == 0 || !takesTraffic(endpoint.Conditions) {
			continue
		}
		ip, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(endpoint.Addresses[0]))
		for _, p := range s.Ports {
			if ok && p.Port != nil && ptr.Deref(p.Protocol, corev1.ProtocolTCP) == corev1.ProtocolTCP {
				result = append(result, netip.AddrPortFrom(ip.Unmap(), uint16(*p.Port)))
			}
		}
	}
	return result
}
