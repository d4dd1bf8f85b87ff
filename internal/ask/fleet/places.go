package fleet

import (
	"context"
	"net/netip"
	"strings"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/sluice/sluice/internal/source/kubeapi"
	"github.com/sluice/sluice/pkg/report"
)

// Places returns what a Service's slices say of each address. The Service is namespace/name.
func (c *Client) Places(ctx context.Context, service string) (map[netip.Addr]report.Place, error) {
	namespace, name, _ := strings.Cut(service, "/")
	q := kubeapi.Query{Resource: "endpointslices", Namespace: namespace}
	q.LabelSelector = discoveryv1.LabelServiceName + "=" + name
	places := map[netip.Addr]report.Place{}
	_, err := list(ctx, c, q, func(slice *discoveryv1.EndpointSlice) {
		for _, e := range slice.Endpoints {
			place := report.Place{Node: ptr.Deref(e.NodeName, "")}
			if e.TargetRef != nil && e.TargetRef.Kind == "Pod" {
				place.Pod = e.TargetRef.Name
			}
			for _, text := range e.Addresses {
				// A new pod can have the address of one that has ended.
				address, err := netip.ParseAddr(text)
				if _, taken := places[address]; err == nil && (!taken || ptr.Deref(e.Conditions.Ready, true)) {
					places[address] = place
				}
			}
		}
	})
	return places, err
}
