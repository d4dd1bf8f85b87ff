package proxier

import (
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/internal/model"
)

// Update is a set of changes that take effect together. It keeps compact copies,
// never the API objects. The zero value is empty and ready to use.
type Update model.Update

func (u *Update) model() *model.Update { return (*model.Update)(u) }

// SetService adds or replaces a Service.
func (u *Update) SetService(s *corev1.Service) { u.model().SetService(s) }

// DeleteService removes a Service.
func (u *Update) DeleteService(namespace, name string) { u.model().DeleteService(namespace, name) }

// SetEndpointSlice adds or replaces an EndpointSlice.
func (u *Update) SetEndpointSlice(s *discoveryv1.EndpointSlice) { u.model().SetEndpointSlice(s) }

// DeleteEndpointSlice removes an EndpointSlice.
func (u *Update) DeleteEndpointSlice(namespace, name string) {
	u.model().DeleteEndpointSlice(namespace, name)
}

// SetNode gives this node's Node, or with nil says that there is none.
func (u *Update) SetNode(n *corev1.Node) { u.model().SetNode(n) }

// ReplaceServices declares u a complete list of Services: any other is deleted.
func (u *Update) ReplaceServices() { u.model().ReplaceServices() }

// ReplaceEndpointSlices is ReplaceServices for EndpointSlices.
func (u *Update) ReplaceEndpointSlices() { u.model().ReplaceEndpointSlices() }

// Merge appends other's changes to u. A complete list replaces all that came before it.
func (u *Update) Merge(other *Update) { u.model().Merge(other.model()) }
