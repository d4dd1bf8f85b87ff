// Package watched says which objects a node follows. Whoever judges a node's
// progress must select the same ones, since it hears nothing of the others.
package watched

import corev1 "k8s.io/api/core/v1"

const (
	// Labels selects the Services and EndpointSlices that are neither headless
	// nor meant for another proxy.
	Labels = "!service.kubernetes.io/service-proxy-name,!" + corev1.IsHeadlessService
	// ServiceFields leaves out headless Services. API servers before 1.31 refuse it.
	ServiceFields = "spec.clusterIP!=" + corev1.ClusterIPNone
)
