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

// Explain runs the command line of "sluice explain" in a pod, and adds each endpoint's pod and node.
func (c *Client) Explain(ctx context.Context, pod Pod, args []string) (report.Explanation, Output, error) {
	e, output, err := query[report.Explanation](ctx, c, pod, "", args...)
	byService := map[string]map[netip.Addr]report.Place{}
	for _, f := range e.Frontends {
		places, known := byService[f.Service]
		if !known && len(f.Endpoints)+len(f.LeftOut) > 0 {
			var failure error
			places, failure = c.Places(ctx, f.Service)
			if failure != nil {
				e.Notes = append(e.Notes, "the endpoints' pods are not named: "+failure.Error())
			}
			byService[f.Service] = places
		}
		for i, endpoint := range f.Endpoints {
			f.Endpoints[i].Place = places[endpoint.Address.Addr()]
		}
		for i, endpoint := range f.LeftOut {
			f.LeftOut[i].Place = places[endpoint.Address.Addr()]
		}
	}
	return e, output, err
}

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
