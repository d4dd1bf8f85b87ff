// Package model keeps Services, EndpointSlices and the Node as compact,
// immutable values, and works out which endpoints serve each Service port on
// this node. It knows nothing of iptables.
package model

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/sluice/sluice/pkg/ipfamily"
)

// Name identifies a namespaced object.
type Name = types.NamespacedName

// ParseName is the inverse of Name.String.
func ParseName(text string) Name {
	namespace, name, _ := strings.Cut(text, "/")
	return Name{Namespace: namespace, Name: name}
}

// CompareNames orders by namespace, then name.
func CompareNames(a, b Name) int {
	if c := strings.Compare(a.Namespace, b.Namespace); c != 0 {
		return c
	}
	return strings.Compare(a.Name, b.Name)
}

// LabelProxyName hands a Service to another proxy, whatever its value.
const LabelProxyName = "service.kubernetes.io/service-proxy-name"

// Service holds what a proxy needs of a v1 Service, for both families.
type Service struct {
	Name    Name
	UID     types.UID
	Created int64 // Unix seconds

	ClusterIPs      []netip.Addr
	ExternalIPs     []netip.Addr
	LoadBalancerIPs []netip.Addr
	SourceRanges    []netip.Prefix // those that parse
	Ports           []ServicePort
	// portIndex has each port's place in Ports, if there are more than fewPorts.
	portIndex map[portKey]int

	// Scheduler is the value of AnnotationScheduler, right or wrong.
	Scheduler string
	// SlowStart is the value of AnnotationSlowStart, and WrongSlowStart its text if that is wrong.
	SlowStart      time.Duration
	WrongSlowStart string

	AffinitySeconds int32 // 0 without ClientIP affinity
	HealthCheckPort uint16
	InternalLocal   bool
	ExternalLocal   bool
	NoFailover      bool // by AnnotationFailover
	// ListsSourceRanges is set if it has any, whether they parse or not.
	ListsSourceRanges bool

	// StrayLabel is set if it has the label that hides a slice. kube-proxy 1.34 then skips it.
	StrayLabel bool
}

// InFamily reports whether a Service, which may be nil, has a ClusterIP in a family.
func (s *Service) InFamily(family ipfamily.Family) bool {
	return s != nil && len(AddrsOf(s.ClusterIPs, family)) > 0
}

// ServicePort is one port of a Service. Name and Protocol identify it.
type ServicePort struct {
	Name     string
	Protocol Protocol
	Port     uint16
	NodePort uint16
	// TargetPort is 0 unless the Service gives it as a number.
	TargetPort uint16
	// TargetName is empty unless the Service gives its targetPort as a name.
	TargetName string
}

// portKey identifies a port within its Service, and joins it with those of the slices.
type portKey struct {
	name     string
	protocol Protocol
}

func (p ServicePort) key() portKey { return portKey{p.Name, p.Protocol} }
func (p SlicePort) key() portKey   { return portKey{p.Name, p.Protocol} }

// fewPorts is how many ports are searched one by one. Most Services so need no map.
const fewPorts = 8

// indexOf returns a port's place in Ports.
func (s *Service) indexOf(key portKey) (int, bool) {
	if s.portIndex != nil {
		i, found := s.portIndex[key]
		return i, found
	}
	i := slices.IndexFunc(s.Ports, func(p ServicePort) bool { return p.key() == key })
	return i, i >= 0
}

// NewService returns nil for a Service that gets no rules.
func NewService(in *corev1.Service) *Service {
	if !proxied(in) {
		return nil
	}
	spec := &in.Spec
	clusterIPs := spec.ClusterIPs
	if len(clusterIPs) == 0 {
		clusterIPs = []string{spec.ClusterIP}
	}
	s := &Service{
		Name:            Name{Namespace: intern(in.Namespace), Name: in.Name},
		UID:             in.UID,
		Created:         in.CreationTimestamp.Unix(),
		ClusterIPs:      parseAddrs(clusterIPs),
		ExternalIPs:     parseAddrs(spec.ExternalIPs),
		Scheduler:       askedScheduler(in.Annotations),
		AffinitySeconds: affinitySeconds(spec),
		NoFailover:      strings.EqualFold(strings.TrimSpace(in.Annotations[AnnotationFailover]), "false"),
		InternalLocal: spec.InternalTrafficPolicy != nil &&
			*spec.InternalTrafficPolicy == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal: spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
	}
	if len(s.ClusterIPs) == 0 {
		return nil
	}
	s.setPorts(spec)
	s.SlowStart, s.WrongSlowStart = parseSlowStart(in.Annotations)
	_, s.StrayLabel = in.Labels[corev1.IsHeadlessService]
	if spec.Type == corev1.ServiceTypeLoadBalancer {
		s.LoadBalancerIPs = loadBalancerIPs(in.Status.LoadBalancer.Ingress)
		s.SourceRanges = parsePrefixes(spec.LoadBalancerSourceRanges)
		s.ListsSourceRanges = len(spec.LoadBalancerSourceRanges) > 0
		if s.ExternalLocal {
			s.HealthCheckPort = portNumber(spec.HealthCheckNodePort)
		}
	}
	return s
}

func proxied(in *corev1.Service) bool {
	_, otherProxy := in.Labels[LabelProxyName]
	// The API allows neither separator in a name. With one, two Services
	// could hash to the same chain.
	ambiguous := strings.ContainsAny(in.Namespace+in.Name, "/:")
	return !otherProxy && !ambiguous && in.Spec.Type != corev1.ServiceTypeExternalName
}

func (s *Service) setPorts(spec *corev1.ServiceSpec) {
	hasNodePorts := spec.Type == corev1.ServiceTypeNodePort || spec.Type == corev1.ServiceTypeLoadBalancer
	s.Ports = make([]ServicePort, 0, len(spec.Ports))
	if len(spec.Ports) > fewPorts {
		s.portIndex = make(map[portKey]int, len(spec.Ports))
	}
	for _, in := range spec.Ports {
		p := ServicePort{Name: intern(in.Name), Protocol: ParseProtocol(string(in.Protocol)), Port: portNumber(in.Port)}
		if in.TargetPort.Type == intstr.Int {
			p.TargetPort = portNumber(in.TargetPort.IntVal)
		} else {
			p.TargetName = intern(in.TargetPort.StrVal)
		}
		if hasNodePorts {
			p.NodePort = portNumber(in.NodePort)
		}
		if _, repeated := s.indexOf(p.key()); repeated || p.Protocol == 0 || p.Port == 0 {
			continue
		}
		if s.portIndex != nil {
			s.portIndex[p.key()] = len(s.Ports)
		}
		s.Ports = append(s.Ports, p)
	}
}

func affinitySeconds(spec *corev1.ServiceSpec) int32 {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	c := spec.SessionAffinityConfig
	if c != nil && c.ClientIP != nil && c.ClientIP.TimeoutSeconds != nil && *c.ClientIP.TimeoutSeconds > 0 {
		return *c.ClientIP.TimeoutSeconds
	}
	return corev1.DefaultClientIPServiceAffinitySeconds
}

func loadBalancerIPs(ingress []corev1.LoadBalancerIngress) []netip.Addr {
	var ips []string
	for _, in := range ingress {
		if in.IPMode == nil || *in.IPMode == corev1.LoadBalancerIPModeVIP {
			ips = append(ips, in.IP)
		}
	}
	return parseAddrs(ips)
}
