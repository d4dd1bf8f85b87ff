package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

// glance is the timeout of a request that is repeated until it succeeds.
const glance = 250 * time.Millisecond

// lateLimit is how long an answer may still come once a request's time is up.
const lateLimit = 30 * time.Second

// route is one way to an untouched Service through one node's rules.
type route struct {
	from    *lab.Namespace
	request lab.Request
}

func (r route) String() string { return fmt.Sprintf("%s -> %s", r.from.Name, r.request) }

// createUntouched makes the Services that carry the traffic and never change.
func (w *world) createUntouched() {
	random := newRandom("untouched")
	for i, kind := range []corev1.ServiceType{corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort} {
		service := lab.Service(metav1.NamespaceDefault, fmt.Sprint("untouched-", i), kind, lab.TCP, lab.UDP)
		service.Spec.ClusterIPs = clusterIPs(4*random.IntN(addressPool/4) + 2*i + 1)
		service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
		if kind == corev1.ServiceTypeNodePort {
			service.Spec.SessionAffinity = corev1.ServiceAffinityClientIP
		}
		w.must(w.applyService(w.t.Context(), service))
		for _, family := range lab.Families {
			var endpoints []discoveryv1.Endpoint
			for _, n := range w.nodes {
				endpoints = append(endpoints, n.server.Endpoint(family))
				n.routes = append(n.routes, w.routesTo(service, n, family)...)
			}
			w.must(w.applySlice(w.t.Context(), lab.Slice(service, family, endpoints...)))
		}
	}
}

// routesTo leads to a NodePort from outside, and to a cluster IP from a pod and
// from the node itself.
func (w *world) routesTo(service *corev1.Service, n *node, family lab.Family) []route {
	var routes []route
	for _, port := range service.Spec.Ports {
		if port.NodePort != 0 {
			routes = append(routes,
				route{w.cluster.Outside, lab.Request{Protocol: port.Protocol, To: n.IPs.Port(family, port.NodePort)}})
			continue
		}
		request := lab.Request{
			Protocol: port.Protocol, To: lab.ParseIPs(service.Spec.ClusterIPs...).Port(family, port.Port),
		}
		routes = append(routes, route{n.client.Namespace, request}, route{n.Namespace, request})
	}
	return routes
}

// awaitRoutes waits for a round in which every route serves, often enough to meet
// both endpoints. The timeout grows with the wait: on a busy machine, some answer
// of each round takes longer than a glance.
func (n *node) awaitRoutes(ctx context.Context) error {
	began := time.Now()
	return lab.Eventually(ctx, patience, func() error {
		for _, r := range slices.Repeat(n.routes, 8) {
			r.request.Timeout = max(glance, time.Since(began)/20)
			if result := r.from.Ask(r.request); result.Outcome != lab.Served {
				return fmt.Errorf("%s is %s", r, result)
			}
		}
		return nil
	})
}

// flush is the time from the loss of some families' nat rules to their repair.
type flush struct {
	families []lab.Family
	// repaired is zero until then.
	repaired time.Time
}

// beginFlush returns the function that ends it.
func (n *node) beginFlush(families []lab.Family) func() {
	f := &flush{families: families}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.flushes = append(n.flushes, f)
	return func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		f.repaired = time.Now()
	}
}

// flushedSince reports whether the family has lacked its rules at any time since.
func (n *node) flushedSince(family lab.Family, since time.Time) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.flushes, func(f *flush) bool {
		return slices.Contains(f.families, family) && (f.repaired.IsZero() || f.repaired.After(since))
	})
}

// Outcomes beside the lab's.
const (
	// excused is for a request that failed between a flush and its repair.
	excused lab.Outcome = "failed during a flush"
	// late is for one that ran out of time, and was then served without being sent again.
	late lab.Outcome = "served late"
)

// traffic is a stream of new connections on every route.
type traffic map[route]*lab.Traffic

func (w *world) startTraffic() traffic {
	all := traffic{}
	for _, n := range w.nodes {
		w.must(n.awaitRoutes(w.t.Context()))
		for _, r := range n.routes {
			all[r] = lab.StartTraffic(*requestPause, func() lab.Result { return w.ask(n, r) })
		}
	}
	return all
}

func (w *world) ask(n *node, r route) lab.Result {
	began := time.Now()
	flow, result := r.from.Open(r.request)
	defer flow.Close()
	if result.Outcome == lab.Served {
		return result
	}
	if n.flushedSince(lab.FamilyOf(r.request.To.Addr()), began) {
		result.Outcome = excused
		return result
	}
	// A starved machine delays packets and loses none, so its answer still comes.
	if errors.Is(result.Err, os.ErrDeadlineExceeded) {
		result = flow.KeepWaiting(lateLimit)
		if result.Outcome == lab.Served {
			w.t.Logf("%s %s was served only after %v", stamp(began), r, time.Since(began))
			result.Outcome = late
			return result
		}
	}
	evidence := w.evidence(n, result.Client)
	w.t.Errorf("%s %s on %s, from %s, was %s\n%s", stamp(began), r, n.Name, result.Client, result, evidence)
	return result
}

func (all traffic) judge(t *testing.T) {
	total := map[lab.Outcome]int{}
	for r, stream := range all {
		tally := stream.Stop()
		for outcome, count := range tally.Outcomes {
			total[outcome] += count
		}
		if tally.Outcomes[lab.Served] == 0 {
			t.Errorf("%s: no request was served", r)
		}
	}
	t.Logf("requests to untouched Services: %v", total)
}
