package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// createMortal makes a Service of two pods, of which one keeps dying while the API calls it ready.
func (w *world) createMortal() {
	var err error
	w.mortal, _, err = w.nodes[0].AddServer("mortal")
	w.must(err)
	service := lab.Service(metav1.NamespaceDefault, "mortal", corev1.ServiceTypeClusterIP, lab.TCP)
	service.Spec.ClusterIPs = clusterIPs(-1)
	service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
	w.must(w.applyService(w.t.Context(), service))
	for _, family := range lab.Families {
		w.must(w.applySlice(w.t.Context(),
			lab.Slice(service, family, w.mortal.Endpoint(family), w.nodes[1].server.Endpoint(family))))
		request := lab.Request{
			To: lab.ParseIPs(service.Spec.ClusterIPs...).Port(family, lab.ServicePort), Patient: true,
			Timeout: 1500 * time.Millisecond, // One SYN is repeated.
		}
		for _, n := range w.nodes {
			w.toMortal = append(w.toMortal, route{n.client.Namespace, request})
		}
	}
}

func (w *world) endpointFaults() (faults []fault) {
	for _, f := range [][2]string{{"is silent", lab.Silence}, {"refuses", lab.Refusal}} {
		faults = append(faults, fault{"a pod " + f[0], time.Second, func(ctx context.Context, _ *rand.Rand) error {
			return errors.Join(w.mortal.Filter(f[1]), w.awaitMortal(ctx, false),
				w.mortal.Filter(), w.awaitMortal(ctx, true))
		}})
	}
	return faults
}

// awaitMortal waits until every node sends clients to that pod again, or none at all. A proxy
// that is killed meanwhile forgets its verdict, and must reach it again.
func (w *world) awaitMortal(ctx context.Context, inUse bool) error {
	const tries = 24
	var routes errgroup.Group
	for _, r := range w.toMortal {
		routes.Go(func() error {
			return lab.Eventually(ctx, patience, func() error {
				for range tries {
					switch result := r.from.Ask(r.request); {
					case result.Outcome != lab.Served || result.Slowed:
						return fmt.Errorf("%s is %s, or only after a repeated SYN", r, result)
					case inUse && result.Backend == w.mortal.Name:
						return nil
					}
				}
				if inUse {
					return fmt.Errorf("%s never reaches the pod that has come back", r)
				}
				return nil
			})
		})
	}
	return routes.Wait()
}
