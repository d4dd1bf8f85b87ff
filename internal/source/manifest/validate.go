package manifest

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// checks finds the first thing that an API server would refuse in the fields that
// become rules. Whatever an API server may have stored passes, leading zeros included.
// Of the API's defaults it fills in those that the model does not assume itself.
type checks struct {
	fault *field.Error
	seen  map[string]bool
}

func (c *checks) refuseIf(wrong bool, fault *field.Error) {
	if wrong && c.fault == nil {
		c.fault = fault
	}
}

func want[T string | int32](c *checks, ok bool, path *field.Path, value T, advice string) {
	if !ok {
		c.refuseIf(true, field.Invalid(path, value, advice))
	}
}

// oneOf also takes an empty value, which stands for the default.
func oneOf[T ~string](c *checks, path *field.Path, value T, allowed ...T) {
	if value != "" && !slices.Contains(allowed, value) {
		c.refuseIf(true, field.NotSupported(path, value, allowed))
	}
}

func (c *checks) name(path *field.Path, name string, faults func(string) []string) {
	c.refuseIf(name == "", field.Required(path, ""))
	advice, _, _ := strings.Cut(strings.Join(faults(name), "; "), " (e.g.")
	want(c, advice == "", path, name, advice)
}

// port takes 0 for no port, unless one is required.
func (c *checks) port(path *field.Path, port int32, required bool) {
	valid := port >= 1 && port <= 65535 || port == 0 && !required
	want(c, valid, path, port, "must be between 1 and 65535, inclusive")
}

func (c *checks) ip(path *field.Path, address string) net.IP {
	ip := netutils.ParseIPSloppy(address)
	want(c, ip != nil, path, address, "must be an IP address")
	return ip
}

// routableIP refuses the addresses that would divert the node's own traffic.
func (c *checks) routableIP(path *field.Path, address string) net.IP {
	ip := c.ip(path, address)
	own := ip.IsUnspecified() || ip.IsLoopback() || ip.IsLinkLocalUnicast() || ip.IsLinkLocalMulticast()
	want(c, !own, path, address, "may not be unspecified, loopback or link-local")
	return ip
}

// few bounds a list whose entries the model compares in pairs.
func (c *checks) few(path *field.Path, entries int) {
	const most = 20_000
	c.refuseIf(entries > most, field.TooMany(path, entries, most))
}

func (c *checks) cidrs(path *field.Path, cidrs []string) {
	c.few(path, len(cidrs))
	for i, cidr := range cidrs {
		_, _, err := netutils.ParseCIDRSloppy(strings.TrimSpace(cidr))
		want(c, err == nil, path.Index(i), cidr, "must be a CIDR, such as 192.0.2.0/24")
	}
}

// unique checks a field of a port against the same field of the ports before.
func (c *checks) unique(port *field.Path, name, value string) {
	c.refuseIf(c.seen[name+"="+value], field.Duplicate(port.Child(name), value))
	c.seen[name+"="+value] = true
}

// portName checks what a Service's and a slice's ports have in common.
func (c *checks) portName(port *field.Path, name string, required bool, protocol corev1.Protocol) {
	if name != "" || required {
		c.name(port.Child("name"), name, validation.IsDNS1123Label)
	}
	c.unique(port, "name", name)
	oneOf(c, port.Child("protocol"), protocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
}

func (c *checks) service(s *corev1.Service) {
	c.name(field.NewPath("metadata", "name"), s.Name, validation.IsDNS1123Label)
	spec, path := &s.Spec, field.NewPath("spec")
	oneOf(c, path.Child("type"), spec.Type, "ClusterIP", "NodePort", "LoadBalancer", "ExternalName")
	c.clusterIPs(path, spec)
	c.servicePorts(path.Child("ports"), spec)
	oneOf(c, path.Child("internalTrafficPolicy"), ptr.Deref(spec.InternalTrafficPolicy, ""), "Cluster", "Local")
	oneOf(c, path.Child("externalTrafficPolicy"), spec.ExternalTrafficPolicy, "Cluster", "Local")
	oneOf(c, path.Child("sessionAffinity"), spec.SessionAffinity, "None", "ClientIP")
	config := spec.SessionAffinityConfig
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP && config != nil && config.ClientIP != nil {
		seconds := ptr.Deref(config.ClientIP.TimeoutSeconds, corev1.DefaultClientIPServiceAffinitySeconds)
		want(c, seconds >= 1 && seconds <= 86400, path.Child("sessionAffinityConfig", "clientIP", "timeoutSeconds"),
			seconds, "must be between 1 and 86400, inclusive")
	}
	c.port(path.Child("healthCheckNodePort"), spec.HealthCheckNodePort, false)
	c.few(path.Child("externalIPs"), len(spec.ExternalIPs))
	for i, address := range spec.ExternalIPs {
		c.routableIP(path.Child("externalIPs").Index(i), address)
	}
	c.cidrs(path.Child("loadBalancerSourceRanges"), spec.LoadBalancerSourceRanges)
	path = field.NewPath("status", "loadBalancer", "ingress")
	c.few(path, len(s.Status.LoadBalancer.Ingress))
	for i, ingress := range s.Status.LoadBalancer.Ingress {
		if ingress.IP != "" {
			c.ip(path.Index(i).Child("ip"), ingress.IP)
		}
		mode := ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP)
		c.refuseIf(mode == "", field.Required(path.Index(i).Child("ipMode"), ""))
		oneOf(c, path.Index(i).Child("ipMode"), mode, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
	}
}

func (c *checks) clusterIPs(path *field.Path, spec *corev1.ServiceSpec) {
	if len(spec.ClusterIPs) > 0 {
		spec.ClusterIP = cmp.Or(spec.ClusterIP, spec.ClusterIPs[0])
		want(c, spec.ClusterIP == spec.ClusterIPs[0], path.Child("clusterIPs").Index(0),
			spec.ClusterIPs[0], "must be the same as clusterIP")
		c.few(path.Child("clusterIPs"), len(spec.ClusterIPs))
	}
	if spec.ClusterIP == corev1.ClusterIPNone || spec.ClusterIP == "" && len(spec.ClusterIPs) == 0 {
		return
	}
	first := c.ip(path.Child("clusterIP"), spec.ClusterIP)
	for i := 1; i < len(spec.ClusterIPs); i++ {
		path, address := path.Child("clusterIPs").Index(i), spec.ClusterIPs[i]
		otherFamily := netutils.IPFamilyOf(c.ip(path, address)) != netutils.IPFamilyOf(first)
		want(c, i == 1 && otherFamily, path, address, "there may be only one address of each IP family")
	}
}

func (c *checks) servicePorts(path *field.Path, spec *corev1.ServiceSpec) {
	needsPorts := spec.ClusterIP != corev1.ClusterIPNone && spec.Type != corev1.ServiceTypeExternalName
	c.refuseIf(needsPorts && len(spec.Ports) == 0, field.Required(path, ""))
	c.few(path, len(spec.Ports))
	for i, port := range spec.Ports {
		path, protocol := path.Index(i), cmp.Or(port.Protocol, corev1.ProtocolTCP)
		c.portName(path, port.Name, len(spec.Ports) > 1, protocol)
		c.port(path.Child("port"), port.Port, true)
		c.unique(path, "port", fmt.Sprint(port.Port, "/", protocol))
		if port.NodePort != 0 {
			c.port(path.Child("nodePort"), port.NodePort, true)
			c.unique(path, "nodePort", fmt.Sprint(port.NodePort, "/", protocol))
			c.refuseIf(spec.Type == "" || spec.Type == corev1.ServiceTypeClusterIP,
				field.Forbidden(path.Child("nodePort"), "needs type NodePort or LoadBalancer"))
		}
	}
}

func (c *checks) endpointSlice(s *discoveryv1.EndpointSlice) {
	c.name(field.NewPath("metadata", "name"), s.Name, validation.IsDNS1123Subdomain)
	c.refuseIf(s.AddressType == "", field.Required(field.NewPath("addressType"), "IPv4 or IPv6"))
	oneOf(c, field.NewPath("addressType"), s.AddressType, "IPv4", "IPv6", "FQDN")
	otherFamily := fmt.Sprintf("must be an %s address, as addressType says", s.AddressType)
	for i, endpoint := range s.Endpoints {
		path := field.NewPath("endpoints").Index(i).Child("addresses")
		if len(endpoint.Addresses) == 0 {
			c.refuseIf(true, field.Required(path, "must contain at least 1 address"))
		}
		for j, address := range endpoint.Addresses {
			if s.AddressType != discoveryv1.AddressTypeFQDN {
				isIPv6 := netutils.IsIPv6(c.routableIP(path.Index(j), address))
				want(c, isIPv6 == (s.AddressType == discoveryv1.AddressTypeIPv6), path.Index(j), address, otherFamily)
			}
		}
	}
	for i, port := range s.Ports {
		path, name := field.NewPath("ports").Index(i), ptr.Deref(port.Name, "")
		s.Ports[i].Name = &name
		c.portName(path, name, false, ptr.Deref(port.Protocol, ""))
		c.port(path.Child("port"), ptr.Deref(port.Port, 0), false)
	}
}

func (c *checks) node(n *corev1.Node) {
	c.name(field.NewPath("metadata", "name"), n.Name, validation.IsDNS1123Subdomain)
	if len(n.Spec.PodCIDRs) == 0 && n.Spec.PodCIDR != "" {
		n.Spec.PodCIDRs = []string{n.Spec.PodCIDR}
	}
	c.cidrs(field.NewPath("spec", "podCIDRs"), n.Spec.PodCIDRs)
	for i, address := range n.Status.Addresses {
		if address.Type == corev1.NodeInternalIP || address.Type == corev1.NodeExternalIP {
			c.ip(field.NewPath("status", "addresses").Index(i).Child("address"), address.Address)
		}
	}
}
