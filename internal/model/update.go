package model

import (
	"cmp"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/pkg/report"
)

// Update is a set of changes that take effect together. It keeps compact
// copies, never the API objects. The zero value is empty and ready to use.
type Update struct {
	services []change[Service]
	slices   []change[Slice]
	ranges   []change[serviceCIDR]
	nodes    []change[nodeAddresses]
	node     *Node
	versions report.Versions

	apiServers []netip.AddrPort // nil for no change

	allServices, allSlices, allRanges, allNodes, hasNode bool
}

// change sets the named object, or deletes it if value is nil.
type change[T Service | Slice | serviceCIDR | nodeAddresses] struct {
	name  Name
	value *T
	// unproxied marks a Service that exists, and has no value because it gets no rules.
	unproxied bool
}

// SetService adds or replaces a Service.
func (u *Update) SetService(s *corev1.Service) {
	service := NewService(s)
	u.services = append(u.services,
		change[Service]{Name{Namespace: intern(s.Namespace), Name: s.Name}, service, service == nil})
}

// DeleteService removes a Service.
func (u *Update) DeleteService(namespace, name string) {
	u.services = append(u.services, change[Service]{name: Name{Namespace: namespace, Name: name}})
}

// SetEndpointSlice adds or replaces an EndpointSlice.
func (u *Update) SetEndpointSlice(s *discoveryv1.EndpointSlice) {
	u.slices = append(u.slices,
		change[Slice]{name: Name{Namespace: intern(s.Namespace), Name: s.Name}, value: NewSlice(s)})
}

// DeleteEndpointSlice removes an EndpointSlice.
func (u *Update) DeleteEndpointSlice(namespace, name string) {
	u.slices = append(u.slices, change[Slice]{name: Name{Namespace: namespace, Name: name}})
}

// SetNode gives this node's Node, or with nil says that there is none.
func (u *Update) SetNode(n *corev1.Node) { u.node, u.hasNode = NewNode(n), true }

// ReplaceServices declares u a complete list of Services: any other is deleted.
func (u *Update) ReplaceServices() { u.allServices = true }

// ReplaceEndpointSlices is ReplaceServices for EndpointSlices.
func (u *Update) ReplaceEndpointSlices() { u.allSlices = true }

// SetServicesVersion says that with u the Services are as at this resource
// version. It is optional, and lets the node report how far it has got.
func (u *Update) SetServicesVersion(version string) {
	u.versions.Services = report.ParseVersion(version)
}

// SetEndpointSlicesVersion is SetServicesVersion for EndpointSlices.
func (u *Update) SetEndpointSlicesVersion(version string) {
	u.versions.EndpointSlices = report.ParseVersion(version)
}

// versionsAfter returns the position that u leads to. A list may lead back.
func (u *Update) versionsAfter(before report.Versions) report.Versions {
	return report.Versions{
		Services:       cmp.Or(u.versions.Services, before.Services),
		EndpointSlices: cmp.Or(u.versions.EndpointSlices, before.EndpointSlices),
	}
}

// Merge makes u have the effect of u followed by other. A complete list in other
// replaces all that u says of that kind of object.
func (u *Update) Merge(other *Update) {
	if other.allServices {
		u.services = nil
	}
	if other.allSlices {
		u.slices = nil
	}
	if other.allRanges {
		u.ranges = nil
	}
	if other.allNodes {
		u.nodes = nil
	}
	u.nodes, u.allNodes = append(u.nodes, other.nodes...), u.allNodes || other.allNodes
	u.ranges, u.allRanges = append(u.ranges, other.ranges...), u.allRanges || other.allRanges
	u.services = append(u.services, other.services...)
	u.slices = append(u.slices, other.slices...)
	u.allServices = u.allServices || other.allServices
	u.allSlices = u.allSlices || other.allSlices
	u.versions = other.versionsAfter(u.versions)
	if other.apiServers != nil {
		u.apiServers = other.apiServers
	}
	if other.hasNode {
		u.node, u.hasNode = other.node, true
	}
}
