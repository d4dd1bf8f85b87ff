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

// SetNodeAddresses adds or replaces the addresses of any of the cluster's Nodes.
// The ipvs mode needs them, to tell a Service's address from a machine's.
func (u *Update) SetNodeAddresses(n *corev1.Node) { u.model().SetNodeAddresses(n) }

// DeleteNodeAddresses removes those of one Node.
func (u *Update) DeleteNodeAddresses(name string) { u.model().DeleteNodeAddresses(name) }

// ReplaceNodeAddresses is ReplaceServices for the addresses of Nodes. Before the
// first such list, only ClusterIPs are made local to the node.
func (u *Update) ReplaceNodeAddresses() { u.model().ReplaceNodeAddresses() }

// ReplaceServices declares u a complete list of Services: any other is deleted.
func (u *Update) ReplaceServices() { u.model().ReplaceServices() }

// ReplaceEndpointSlices is ReplaceServices for EndpointSlices.
func (u *Update) ReplaceEndpointSlices() { u.model().ReplaceEndpointSlices() }

// Merge appends other's changes to u. A complete list replaces all that came before it.
func (u *Update) Merge(other *Update) { u.model().Merge(other.model()) }
