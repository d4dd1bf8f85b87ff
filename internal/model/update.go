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
	services list[Service]
	slices   list[Slice]
	ranges   list[[]netip.Prefix]
	nodes    list[[]netip.Addr]
	node     *Node
	hasNode  bool
	versions report.Versions

	apiServers []netip.AddrPort // nil for no change

}

// object is a kind of which a Store has many: besides the first two, the ranges of a
// ServiceCIDR and the addresses of a Node.
type object interface {
	Service | Slice | []netip.Prefix | []netip.Addr
}

// list is the changes to one kind of object. A complete one also deletes all that it does not name.
type list[T object] struct {
	changes  []change[T]
	complete bool
}

func (l *list[T]) set(namespace, name string, value *T) {
	l.changes = append(l.changes, change[T]{name: Name{Namespace: intern(namespace), Name: name}, value: value})
}

func (l *list[T]) merge(other list[T]) {
	if other.complete {
		*l = list[T]{complete: true}
	}
	l.changes = append(l.changes, other.changes...)
}

// change sets the named object, or deletes it if value is nil.
type change[T object] struct {
	name  Name
	value *T
	// unproxied marks a Service that exists, and has no value because it gets no rules.
	unproxied bool
}

// SetService adds or replaces a Service.
func (u *Update) SetService(s *corev1.Service) {
	service := NewService(s)
	u.services.changes = append(u.services.changes,
		change[Service]{Name{Namespace: intern(s.Namespace), Name: s.Name}, service, service == nil})
}

// DeleteService removes a Service.
func (u *Update) DeleteService(namespace, name string) { u.services.set(namespace, name, nil) }

// SetEndpointSlice adds or replaces an EndpointSlice.
func (u *Update) SetEndpointSlice(s *discoveryv1.EndpointSlice) {
	u.slices.set(s.Namespace, s.Name, NewSlice(s))
}

// DeleteEndpointSlice removes an EndpointSlice.
func (u *Update) DeleteEndpointSlice(namespace, name string) { u.slices.set(namespace, name, nil) }

// SetNode gives this node's Node, or with nil says that there is none.
func (u *Update) SetNode(n *corev1.Node) { u.node, u.hasNode = NewNode(n), true }

// ReplaceServices declares u a complete list of Services: any other is deleted.
func (u *Update) ReplaceServices() { u.services.complete = true }

// ReplaceEndpointSlices is ReplaceServices for EndpointSlices.
func (u *Update) ReplaceEndpointSlices() { u.slices.complete = true }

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
	u.services.merge(other.services)
	u.slices.merge(other.slices)
	u.ranges.merge(other.ranges)
	u.nodes.merge(other.nodes)
	u.versions = other.versionsAfter(u.versions)
	if other.apiServers != nil {
		u.apiServers = other.apiServers
	}
	if other.hasNode {
		u.node, u.hasNode = other.node, true
	}
}
