package manifest

import (
	"cmp"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// orDefault points *p at fallback if it is nil.
func orDefault[T any](p **T, fallback T) {
	if *p == nil {
		*p = ptr.To(fallback)
	}
}

// mirror fills a field and its dual-stack plural from each other.
func mirror(first *string, all *[]string) {
	if len(*all) == 0 && *first != "" {
		*all = []string{*first}
	} else if len(*all) > 0 && *first == "" {
		*first = (*all)[0]
	}
}

func defaultService(s *corev1.Service) {
	s.Namespace = cmp.Or(s.Namespace, metav1.NamespaceDefault)
	spec := &s.Spec
	spec.Type = cmp.Or(spec.Type, corev1.ServiceTypeClusterIP)
	mirror(&spec.ClusterIP, &spec.ClusterIPs)
	for i := range spec.Ports {
		spec.Ports[i].Protocol = cmp.Or(spec.Ports[i].Protocol, corev1.ProtocolTCP)
	}

	orDefault(&spec.InternalTrafficPolicy, corev1.ServiceInternalTrafficPolicyCluster)
	spec.ExternalTrafficPolicy = cmp.Or(spec.ExternalTrafficPolicy, corev1.ServiceExternalTrafficPolicyCluster)

	spec.SessionAffinity = cmp.Or(spec.SessionAffinity, corev1.ServiceAffinityNone)
	if spec.SessionAffinity == corev1.ServiceAffinityClientIP {
		orDefault(&spec.SessionAffinityConfig, corev1.SessionAffinityConfig{})
		orDefault(&spec.SessionAffinityConfig.ClientIP, corev1.ClientIPConfig{})
		orDefault(&spec.SessionAffinityConfig.ClientIP.TimeoutSeconds, corev1.DefaultClientIPServiceAffinitySeconds)
	}
}

func defaultEndpointSlice(s *discoveryv1.EndpointSlice) {
	s.Namespace = cmp.Or(s.Namespace, metav1.NamespaceDefault)
	for i := range s.Ports {
		orDefault(&s.Ports[i].Name, "")
		orDefault(&s.Ports[i].Protocol, corev1.ProtocolTCP)
	}
}

func defaultNode(n *corev1.Node) {
	mirror(&n.Spec.PodCIDR, &n.Spec.PodCIDRs)
}
