package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// A client is a place that probes come from, in either world.
type client struct {
	name string
	in   func(*world) *lab.Namespace
}

// Both pods are endpoints of some Services, so they also reach themselves.
var clients = []client{
	{"local pod", func(w *world) *lab.Namespace { return w.a1.Namespace }},
	{"remote pod", func(w *world) *lab.Namespace { return w.b1.Namespace }},
	{"node", func(w *world) *lab.Namespace { return w.a.Namespace }},
	{"outside", func(w *world) *lab.Namespace { return w.outside }},
}

// A door is an address and port of a Service, or one that only looks like it.
type door struct {
	kind    string
	request lab.Request
}

// doors lists what to probe, in an order that depends only on the design.
func (w *world) doors(d design, s *corev1.Service) []door {
	var doors []door
	for _, port := range s.Spec.Ports {
		add := func(kind string, ips lab.IPs, number int32) {
			for _, ip := range ips.Strings() {
				doors = append(doors, door{kind, lab.Request{
					Protocol: port.Protocol, To: netip.AddrPortFrom(netip.MustParseAddr(ip), uint16(number)),
				}})
			}
		}
		add("ClusterIP", lab.ParseIPs(s.Spec.ClusterIPs...), port.Port)
		add("externalIP", lab.ParseIPs(s.Spec.ExternalIPs...), port.Port)
		if d.Type == corev1.ServiceTypeLoadBalancer && d.ExternalIPs != "balancer" {
			add("load balancer", balancerIPs, port.Port)
		}
		if port.NodePort != 0 {
			add("NodePort", w.a.IPs, port.NodePort)
			add("NodePort on the bridge", d.addresses(w.a.Gateway), port.NodePort)
			add("NodePort on localhost", d.addresses(lab.ParseIPs("127.0.0.1", "::1")), port.NodePort)
		}
	}
	return doors
}

// A probe is one client's requests to one door.
type probe struct {
	door
	client client
	// design is nil at a door of no Service.
	design *design
	// plain is set under affinity, where a client sees one endpoint of many: it is
	// the same door of a Service without affinity, which shows them all.
	plain *lab.Request
}

// answers is the set of all that became of a probe's requests.
type answers map[string]bool

const (
	lostAnswer    = string(lab.Lost)
	refusedAnswer = string(lab.Refused)
	slowRefusal   = "refused after a second SYN"
)

func (a answers) String() string { return strings.Join(slices.Sorted(maps.Keys(a)), "; ") }

// served reports whether an endpoint answered any request.
func (a answers) served() bool { return strings.Contains(a.String(), " saw ") }

func (a answers) within(b answers) bool {
	return !slices.ContainsFunc(slices.Collect(maps.Keys(a)), func(answer string) bool { return !b[answer] })
}

// waited reports whether any request cost a time-out.
func (a answers) waited() bool { return a[lostAnswer] || a[slowRefusal] }

// answerTo makes one request. The kernel completes a handshake at once, but a backend
// must be scheduled: so only a connection that was never made is given up early.
func answerTo(from *lab.Namespace, request lab.Request) string {
	const moreWaits = 20
	flow, result := from.Open(request)
	defer flow.Close()
	for i := 0; i < moreWaits && request.Protocol == lab.TCP && result.Outcome == lab.Lost; i++ {
		again := flow.Ask()
		if again.Outcome != lab.Lost && again.Outcome != lab.Served {
			break // It is not connected.
		}
		result = again
	}
	switch {
	case errors.Is(result.Err, lab.ErrSlowRefusal):
		return slowRefusal
	case result.Outcome == lab.Served:
		return fmt.Sprintf("%s saw %s", result.Endpoint, result.Source)
	}
	return string(result.Outcome)
}

// sample adds the answers to some requests, at the cost of one time-out at most. It
// ends at the first, and once there has been one, it makes its requests all at once.
func (a answers) sample(from *lab.Namespace, request lab.Request, count int) {
	if !a.waited() {
		for i := 0; i < count && !a.waited(); i++ {
			a[answerTo(from, request)] = true
		}
		return
	}
	results := make(chan string)
	for range count {
		go func() { results <- answerTo(from, request) }()
	}
	for range count {
		a[<-results] = true
	}
}

// A finding is a probe with its answers under both proxies.
type finding struct {
	probe
	upstream, sluice answers
	// possible holds upstream's answers at the plain door.
	possible answers
}

func (f finding) String() string {
	return fmt.Sprintf("%s to %s %s:\n  kube-proxy: %s\n  Sluice:     %s\n  Service:    %+v",
		f.client.name, f.kind, f.request, f.upstream, f.sluice, f.design)
}

// alike allows for chance: under affinity each proxy keeps to a choice of its own.
func (f finding) alike() bool {
	if f.plain != nil && len(f.upstream) == 1 && len(f.sluice) == 1 && f.upstream.within(f.possible) &&
		f.sluice.within(f.possible) {
		return true
	}
	return maps.Equal(f.upstream, f.sluice)
}

// try samples both worlds until nothing is left to explain, or until chance can no
// longer be the reason why an endpoint was not seen.
func (t *twins) try(p probe, timeout time.Duration) (f finding, explained bool) {
	const batches, slowBatches = 20, 6
	f = finding{p, answers{}, answers{}, answers{}}
	request := p.request
	if request.Protocol == lab.UDP {
		timeout *= 4 // Nothing tells a lost datagram from a slow backend.
	}
	request.Timeout = timeout
	for i := range batches {
		var both sync.WaitGroup
		both.Go(func() { f.upstream.sample(p.client.in(t.upstream), request, t.batch) })
		f.sluice.sample(p.client.in(t.world), request, t.batch)
		both.Wait()
		if p.plain != nil && !f.alike() {
			plain := *p.plain
			plain.Timeout = timeout
			f.possible.sample(p.client.in(t.upstream), plain, t.batch)
		}
		if f.alike() || t.allowanceFor(f) != "" {
			return f, true
		}
		if i >= slowBatches && (f.upstream.waited() || f.sluice.waited()) {
			break
		}
	}
	return f, false
}

// compare returns the differences that nothing allows. The probes of one list run
// in turn, since under affinity one door's choice can change another's.
func (t *twins) compare(lists [][]probe) (differences []finding) {
	const enough = 30
	var mu sync.Mutex
	var group sync.WaitGroup
	t.allowed = map[string]finding{}
	for _, list := range lists {
		group.Go(func() {
			for _, p := range list {
				// Many requests are rightly dropped, so the first try is impatient. On a busy
				// machine it can be wrong, and only the second one counts as a difference.
				f, explained := t.try(p, t.impatience)
				if !explained {
					f, explained = t.try(p, 0)
				}
				mu.Lock()
				t.probes++
				if f.upstream.served() {
					t.served++
				}
				if !explained {
					differences = append(differences, f)
				} else if !f.alike() {
					t.allowed[t.allowanceFor(f)] = f
				}
				done := len(differences) >= enough
				mu.Unlock()
				if done {
					return
				}
			}
		})
	}
	group.Wait()
	return differences
}
