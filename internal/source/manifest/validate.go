package manifest

import (
	"fmt"
	"net"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"
)

const maxAffinitySeconds = 86400

// checks gathers what an API server would refuse in the fields that become
// rules. Whatever an API server may have stored passes, leading zeros included.
type checks struct {
	problems field.ErrorList
}

func (c *checks) add(problem *field.Error) {
	c.problems = append(c.problems, problem)
}

func (c *checks) name(path *field.Path, name string, faults func(string) []string) {
	if name == "" {
		c.add(field.Required(path, ""))
	} else if found := faults(name); len(found) > 0 {
		advice, _, _ := strings.Cut(found[0], " (e.g.")
		c.add(field.Invalid(path, name, advice))
	}
}

func (c *checks) port(path *field.Path, port int32) {
	if found := validation.IsValidPortNum(int(port)); len(found) > 0 {
		c.add(field.Invalid(path, port, found[0]))
	}
}

func (c *checks) ip(path *field.Path, address string) net.IP {
	ip := netutils.ParseIPSloppy(address)
	if ip == nil {
		c.add(field.Invalid(path, address, "must be an IP address"))
	}
	return ip
}

// routableIP refuses the addresses that would divert the node's own traffic.
func (c *checks) routableIP(path *field.Path, address string) net.IP {
	ip := c.ip(path, address)
	if ip.IsUnspecified() || ip.IsLoopback() || ip.IsLinkLocalUnicast() || ip.IsLinkLocalMulticast() {
		c.add(field.Invalid(path, address, "may not be unspecified, loopback or link-local"))
	}
	return ip
}

func (c *checks) cidrs(path *field.Path, cidrs []string) {
	for i, cidr := range cidrs {
		if _, _, err := netutils.ParseCIDRSloppy(strings.TrimSpace(cidr)); err != nil {
			c.add(field.Invalid(path.Index(i), cidr, "must be a CIDR, such as 192.0.2.0/24"))
		}
	}
}

func (c *checks) unique(path *field.Path, value string, seen map[string]bool) {
	if seen[value] {
		c.add(field.Duplicate(path, value))
	}
	seen[value] = true
}

func oneOf[T ~string](c *checks, path *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		c.add(field.NotSupported(path, value, allowed))
	}
}

func (c *checks) protocol(path *field.Path, protocol corev1.Protocol) {
	oneOf(c, path, protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
}

func validateService(s *corev1.Service) field.ErrorList {
	c := &checks{}
	c.name(field.NewPath("metadata", "name"), s.Name, validation.IsDNS1123Label)
	c.name(field.NewPath("metadata", "namespace"), s.Namespace, validation.IsDNS1123Label)

	spec, path := &s.Spec, field.NewPath("spec")
	oneOf(c, path.Child("type"), spec.Type,
		corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	c.clusterIPs(path, spec)
	c.servicePorts(path.Child("ports"), spec)
	c.policies(path, spec)
	for i, address := range spec.ExternalIPs {
		c.routableIP(path.Child("externalIPs").Index(i), address)
	}
	c.cidrs(path.Child("loadBalancerSourceRanges"), spec.LoadBalancerSourceRanges)
	for i, ingress := range s.Status.LoadBalancer.Ingress {
		path := field.NewPath("status", "loadBalancer", "ingress").Index(i)
		if ingress.IP != "" {
			c.ip(path.Child("ip"), ingress.IP)
		}
		if ingress.IPMode != nil {
			oneOf(c, path.Child("ipMode"), *ingress.IPMode, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
		}
	}
	return c.problems
}

func (c *checks) clusterIPs(path *field.Path, spec *corev1.ServiceSpec) {
	if len(spec.ClusterIPs) == 0 {
		return
	}
	if spec.ClusterIP != spec.ClusterIPs[0] {
		c.add(field.Invalid(path.Child("clusterIPs").Index(0), spec.ClusterIPs[0], "must be the same as clusterIP"))
	}
	if spec.ClusterIP == corev1.ClusterIPNone {
		return
	}
	first := c.ip(path.Child("clusterIP"), spec.ClusterIP)
	for i := 1; i < len(spec.ClusterIPs); i++ {
		path := path.Child("clusterIPs").Index(i)
		if ip := c.ip(path, spec.ClusterIPs[i]); i > 1 || netutils.IPFamilyOf(ip) == netutils.IPFamilyOf(first) {
			c.add(field.Invalid(path, spec.ClusterIPs[i], "there may be only one address of each IP family"))
		}
	}
}

func (c *checks) servicePorts(path *field.Path, spec *corev1.ServiceSpec) {
	if len(spec.Ports) == 0 && spec.ClusterIP != corev1.ClusterIPNone && spec.Type != corev1.ServiceTypeExternalName {
		c.add(field.Required(path, ""))
	}
	names, ports, nodePorts := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for i, port := range spec.Ports {
		path := path.Index(i)
		if port.Name != "" || len(spec.Ports) > 1 {
			c.name(path.Child("name"), port.Name, validation.IsDNS1123Label)
			c.unique(path.Child("name"), port.Name, names)
		}
		c.protocol(path.Child("protocol"), port.Protocol)
		c.port(path.Child("port"), port.Port)
		c.unique(path.Child("port"), fmt.Sprint(port.Port, "/", port.Protocol), ports)
		if port.NodePort == 0 {
			continue
		}
		c.port(path.Child("nodePort"), port.NodePort)
		c.unique(path.Child("nodePort"), fmt.Sprint(port.NodePort, "/", port.Protocol), nodePorts)
		if spec.Type == corev1.ServiceTypeClusterIP {
			c.add(field.Forbidden(path.Child("nodePort"), "needs type NodePort or LoadBalancer"))
		}
	}
}

func (c *checks) policies(path *field.Path, spec *corev1.ServiceSpec) {
	oneOf(c, path.Child("internalTrafficPolicy"), *spec.InternalTrafficPolicy,
		corev1.ServiceInternalTrafficPolicyCluster, corev1.ServiceInternalTrafficPolicyLocal)
	oneOf(c, path.Child("externalTrafficPolicy"), spec.ExternalTrafficPolicy,
		corev1.ServiceExternalTrafficPolicyCluster, corev1.ServiceExternalTrafficPolicyLocal)
	oneOf(c, path.Child("sessionAffinity"), spec.SessionAffinity, corev1.ServiceAffinityNone, corev1.ServiceAffinityClientIP)
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		if seconds := *spec.SessionAffinityConfig.ClientIP.TimeoutSeconds; seconds < 1 || seconds > maxAffinitySeconds {
			c.add(field.Invalid(path.Child("sessionAffinityConfig", "clientIP", "timeoutSeconds"), seconds,
				validation.InclusiveRangeError(1, maxAffinitySeconds)))
		}
	}
	if spec.HealthCheckNodePort != 0 {
		c.port(path.Child("healthCheckNodePort"), spec.HealthCheckNodePort)
	}
}

func validateEndpointSlice(s *discoveryv1.EndpointSlice) field.ErrorList {
	c := &checks{}
	c.name(field.NewPath("metadata", "name"), s.Name, validation.IsDNS1123Subdomain)
	c.name(field.NewPath("metadata", "namespace"), s.Namespace, validation.IsDNS1123Label)
	oneOf(c, field.NewPath("addressType"), s.AddressType,
		discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6, discoveryv1.AddressTypeFQDN)
	for i := range s.Endpoints {
		c.endpoint(field.NewPath("endpoints").Index(i), &s.Endpoints[i], s.AddressType)
	}
	names := map[string]bool{}
	for i, port := range s.Ports {
		path := field.NewPath("ports").Index(i)
		if *port.Name != "" {
			c.name(path.Child("name"), *port.Name, validation.IsDNS1123Label)
		}
		c.unique(path.Child("name"), *port.Name, names)
		c.protocol(path.Child("protocol"), *port.Protocol)
		if port.Port != nil && *port.Port != 0 {
			c.port(path.Child("port"), *port.Port)
		}
	}
	return c.problems
}

func (c *checks) endpoint(path *field.Path, e *discoveryv1.Endpoint, addressType discoveryv1.AddressType) {
	if len(e.Addresses) == 0 {
		c.add(field.Required(path.Child("addresses"), "must contain at least 1 address"))
	}
	if addressType == discoveryv1.AddressTypeFQDN {
		return
	}
	for i, address := range e.Addresses {
		path := path.Child("addresses").Index(i)
		if ip := c.routableIP(path, address); netutils.IsIPv6(ip) != (addressType == discoveryv1.AddressTypeIPv6) {
			c.add(field.Invalid(path, address, fmt.Sprintf("must be an %s address, as addressType says", addressType)))
		}
	}
}

func validateNode(n *corev1.Node) field.ErrorList {
	c := &checks{}
	c.name(field.NewPath("metadata", "name"), n.Name, validation.IsDNS1123Subdomain)
	c.cidrs(field.NewPath("spec", "podCIDRs"), n.Spec.PodCIDRs)
	for i, address := range n.Status.Addresses {
		if address.Type == corev1.NodeInternalIP || address.Type == corev1.NodeExternalIP {
			c.ip(field.NewPath("status", "addresses").Index(i).Child("address"), address.Address)
		}
	}
	return c.problems
}
