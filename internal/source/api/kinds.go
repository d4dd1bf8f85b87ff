package api

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/kubeapi"
)

// object is an API object of one of the kinds below.
type object interface {
	runtime.Object
	metav1.Object
	Unmarshal(protobuf []byte) error
}

// kind says how to ask for one kind of object and how to record it.
type kind struct {
	resource, labelSelector, fieldSelector string
	// optional is set for a kind that an older cluster lacks or forbids. Its failures are no outage.
	optional bool
	// wanted says whether an optional kind is followed at all.
	wanted func(*Source) bool

	newObject func() object
	// replace marks an update as the complete list of this kind.
	replace     func(*model.Update)
	set, remove func(*model.Update, object)
	setVersion  func(*model.Update, string)
}

func services() kind {
	return kind{
		resource: "services", labelSelector: kubeapi.ServiceLabels, fieldSelector: kubeapi.ServiceFields,

		newObject:  func() object { return &corev1.Service{} },
		replace:    (*model.Update).ReplaceServices,
		setVersion: (*model.Update).SetServicesVersion,
		set:        func(u *model.Update, o object) { u.SetService(o.(*corev1.Service)) },
		remove:     func(u *model.Update, o object) { u.DeleteService(o.GetNamespace(), o.GetName()) },
	}
}

// endpointSlices shows each new or changed slice to saw, which must not keep it.
func endpointSlices(saw func(*discoveryv1.EndpointSlice)) kind {
	return kind{
		resource: "endpointslices", labelSelector: kubeapi.SliceLabels,

		newObject:  func() object { return &discoveryv1.EndpointSlice{} },
		replace:    (*model.Update).ReplaceEndpointSlices,
		setVersion: (*model.Update).SetEndpointSlicesVersion,
		set: func(u *model.Update, o object) {
			slice := o.(*discoveryv1.EndpointSlice)
			saw(slice)
			u.SetEndpointSlice(slice)
		},
		remove: func(u *model.Update, o object) { u.DeleteEndpointSlice(o.GetNamespace(), o.GetName()) },
	}
}

func node(name string) kind {
	return kind{
		resource: "nodes", fieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, name).String(),

		newObject:  func() object { return &corev1.Node{} },
		replace:    func(u *model.Update) { u.SetNode(nil) },
		setVersion: func(*model.Update, string) {},
		set:        func(u *model.Update, o object) { u.SetNode(o.(*corev1.Node)) },
		remove:     func(u *model.Update, _ object) { u.SetNode(nil) },
	}
}

// nodeAddresses is all Nodes, for their addresses.
func nodeAddresses() kind {
	return kind{
		resource: "nodes", optional: true,
		wanted: func(s *Source) bool { return s.NodeAddresses },

		newObject:  func() object { return &corev1.Node{} },
		replace:    (*model.Update).ReplaceNodeAddresses,
		setVersion: func(*model.Update, string) {},
		set:        func(u *model.Update, o object) { u.SetNodeAddresses(o.(*corev1.Node)) },
		remove:     func(u *model.Update, o object) { u.DeleteNodeAddresses(o.GetName()) },
	}
}

func serviceCIDRs() kind {
	return kind{
		resource: "servicecidrs", optional: true,
		wanted: func(s *Source) bool { return s.ServiceCIDRs },

		newObject:  func() object { return &networkingv1.ServiceCIDR{} },
		replace:    (*model.Update).ReplaceServiceCIDRs,
		setVersion: func(*model.Update, string) {},
		set: func(u *model.Update, o object) {
			u.SetServiceCIDR(o.GetName(), o.(*networkingv1.ServiceCIDR).Spec.CIDRs)
		},
		remove: func(u *model.Update, o object) { u.DeleteServiceCIDR(o.GetName()) },
	}
}
