package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// A target is a port on an address per family. Assertions try each of them, over
// TCP and UDP.
type target struct {
	ips       lab.IPs
	port      int32
	protocols []corev1.Protocol
	// sources are the client's addresses, if not its usual ones.
	sources lab.IPs
}

func at(ips lab.IPs, port int32) target {
	return target{ips: ips, port: port, protocols: []corev1.Protocol{lab.TCP, lab.UDP}}
}

func clusterIP(s *corev1.Service) target {
	return at(lab.ParseIPs(s.Spec.ClusterIPs...), s.Spec.Ports[0].Port)
}

func nodePort(node *lab.Node, s *corev1.Service) target {
	return at(node.IPs, s.Spec.Ports[0].NodePort)
}

func (t target) only(family lab.Family) target {
	t.ips = lab.IPs{family: t.ips[family]}
	return t
}

func (t target) over(protocol corev1.Protocol) target {
	t.protocols = []corev1.Protocol{protocol}
	return t
}

func (t target) from(sources lab.IPs) target {
	t.sources = sources
	return t
}

func (t target) requests() []lab.Request {
	var requests []lab.Request
	for family := range t.ips {
		for _, protocol := range t.protocols {
			request := lab.Request{Protocol: protocol, To: t.ips.Port(family, t.port), From: t.sources[family]}
			if inGuest {
				request.Timeout = guestAnswer
			}
			requests = append(requests, request)
		}
	}
	return requests
}

// A want is what should become of every request.
type want struct {
	outcome lab.Outcome
	// verdict is what "sluice explain" should say.
	verdict string
	// pods must each answer some requests, and nobody else any.
	pods []*lab.Pod
	// masqueraded are the pods that see the node's address, not the client's.
	masqueraded []*lab.Pod
}

var (
	refused = want{outcome: lab.Refused, verdict: "rejected"}
	dropped = want{outcome: lab.Lost, verdict: "dropped"}
	// closedPort is for a port of the node that no rule knows.
	closedPort = want{outcome: lab.Refused, verdict: "not-a-service"}
	// unserved is for an address that no rule knows: it leaves by the default route.
	unserved = want{outcome: lab.Lost, verdict: "not-a-service"}
)

// servedBy wants these pods to answer, and to see the client's own address.
func servedBy(pods ...*lab.Pod) want {
	return want{outcome: lab.Served, verdict: "forwarded", pods: pods}
}

// masqueradedTo wants these pods to answer, and to see the node's address.
func masqueradedTo(pods ...*lab.Pod) want {
	return want{outcome: lab.Served, verdict: "forwarded", pods: pods, masqueraded: pods}
}

func (a want) and(b want) want {
	return want{a.outcome, a.verdict, slices.Concat(a.pods, b.pods), slices.Concat(a.masqueraded, b.masqueraded)}
}

// expect asserts what becomes of requests, with no retry. It also holds Sluice's
// own explanation against the packets.
func (w *world) expect(from *lab.Namespace, to target, want want) {
	w.Helper()
	if err := w.check(from, to, want); err != nil {
		w.Error(err)
	}
}

// await is expect for changes that settle cannot wait for.
func (w *world) await(from *lab.Namespace, to target, want want) {
	w.Helper()
	w.eventually(func() error { return w.check(from, to, want) })
}

func (w *world) check(from *lab.Namespace, to target, want want) error {
	requests := to.requests()
	errs := make([]error, len(requests))
	var group sync.WaitGroup
	for i, request := range requests {
		group.Go(func() {
			if err := w.checkRequest(from, request, want); err != nil {
				errs[i] = fmt.Errorf("%s to %s: %w", from.Name, request, err)
			}
		})
	}
	group.Wait()
	return errors.Join(errs...)
}

func (w *world) checkRequest(from *lab.Namespace, request lab.Request, want want) error {
	// The least finds a stray endpoint; the most gives each wanted one its turn.
	least, most := 25, 500
	if want.outcome == lab.Lost {
		least, request.Timeout = 1, 700*time.Millisecond
	}
	node := w.entryNode(from, request.To.Addr())
	seen := map[string]lab.Result{}
	for i := 0; i < least || len(seen) < len(want.pods); i++ {
		if i == most {
			return fmt.Errorf("only %d of %d pods ever answered: %v", len(seen), len(want.pods), seen)
		}
		result := from.Ask(request)
		if want.outcome == lab.Refused && errors.Is(result.Err, lab.ErrSlowRefusal) && !w.isSluice(node) {
			return nil // Upstream refuses TCP by ICMP.
		}
		if err := want.judge(node, result); err != nil {
			return err
		}
		seen[result.Backend] = result
	}
	if !w.isSluice(node) || w.proxies[node].Exited() {
		return nil
	}
	return checkExplanation(w.proxies[node], request, want.verdict, slices.Collect(maps.Values(seen)))
}

func (want want) judge(node *lab.Node, result lab.Result) error {
	if result.Outcome != want.outcome {
		return fmt.Errorf("%s, want %s", result, want.outcome)
	}
	if result.Outcome != lab.Served {
		return nil
	}
	i := slices.IndexFunc(want.pods, func(pod *lab.Pod) bool { return pod.Name == result.Backend })
	if i < 0 {
		return errors.New(result.String() + ", want another pod")
	}
	source := result.Client.Addr()
	if slices.Contains(want.masqueraded, want.pods[i]) {
		source = masqueradeAddress(node, result.Endpoint.Addr())
	}
	if result.Source != source {
		return fmt.Errorf("%s, want it to see %s", result, source)
	}
	return nil
}

// masqueradeAddress is the node's address on its way to an endpoint.
func masqueradeAddress(node *lab.Node, endpoint netip.Addr) netip.Addr {
	family := lab.FamilyOf(endpoint)
	if node.PodCIDRs[family].Contains(endpoint) {
		return node.Gateway[family]
	}
	return node.IPs[family]
}

// entryNode is the node whose rules decide on a request.
func (w *world) entryNode(from *lab.Namespace, to netip.Addr) *lab.Node {
	family := lab.FamilyOf(to)
	onB := from == w.b.Namespace || w.b.PodCIDRs[family].Contains(from.IPs[family])
	if to == w.b.IPs[family] || onB && to != w.a.IPs[family] && w.proxies[w.b] != nil {
		return w.b
	}
	return w.a
}
