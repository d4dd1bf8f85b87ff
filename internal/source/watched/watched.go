// Package watched says which objects a node follows. Whoever judges a node's
// progress must select the same ones, since it hears nothing of the others.
package watched

import corev1 "k8s.io/api/core/v1"

const (
	// ServiceLabels leaves out the Services that are meant for another proxy.
	ServiceLabels = "!service.kubernetes.io/service-proxy-name"
	// SliceLabels leaves out the slices of headless Services. It does not go by the
	// proxy's name too: a slice's copy of that label can outlast the Service's.
	SliceLabels = "!" + corev1.IsHeadlessService
	// ServiceFields leaves out headless Services. API servers before 1.31 refuse it.
	ServiceFields = "spec.clusterIP!=" + corev1.ClusterIPNone
)
