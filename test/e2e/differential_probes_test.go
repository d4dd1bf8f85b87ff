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
				doors = append(doors, door{kind, lab.Request{Protocol: port.Protocol, To: netip.AddrPortFrom(netip.MustParseAddr(ip), uint16(number))}})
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
	design design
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

func (a answers) within(b answers) bool {
	return !slices.ContainsFunc(slices.Collect(maps.Keys(a)), func(answer string) bool { return !b[answer] })
}

// sample adds the answers to some requests. It ends at one that costs a time-out.
func (a answers) sample(from *lab.Namespace, request lab.Request, count int) (timedOut bool) {
	for range count {
		switch result := from.Ask(request); {
		case errors.Is(result.Err, lab.ErrSlowRefusal):
			a[slowRefusal] = true
			return true
		case result.Outcome == lab.Served:
			a[fmt.Sprintf("%s saw %s", result.Endpoint, result.Source)] = true
		default:
			if a[string(result.Outcome)] = true; result.Outcome == lab.Lost {
				return true
			}
		}
	}
	return false
}

// A finding is a probe with its answers under both proxies.
type finding struct {
	probe
	upstream, sluice answers
	// possible holds upstream's answers at the plain door.
	possible answers
}

func (f finding) String() string {
	return fmt.Sprintf("%s to %s %s:\n  kube-proxy: %s\n  Sluice:     %s\n  Service:    %+v", f.client.name, f.kind, f.request, f.upstream, f.sluice, f.design)
}

// alike allows for chance: under affinity each proxy keeps to a choice of its own.
func (f finding) alike() bool {
	if f.plain != nil && len(f.upstream) == 1 && len(f.sluice) == 1 && f.upstream.within(f.possible) && f.sluice.within(f.possible) {
		return true
	}
	return maps.Equal(f.upstream, f.sluice)
}

// try samples both worlds until nothing is left to explain, or until chance can no
// longer be the reason why an endpoint was not seen.
func (t *twins) try(p probe, timeout time.Duration) (f finding, explained bool) {
	const batch, batches = 12, 20
	f = finding{p, answers{}, answers{}, answers{}}
	request := p.request
	request.Timeout = timeout
	for range batches {
		var upstreamWaited, sluiceWaited bool
		var both sync.WaitGroup
		both.Go(func() { upstreamWaited = f.upstream.sample(p.client.in(t.upstream), request, batch) })
		sluiceWaited = f.sluice.sample(p.client.in(t.world), request, batch)
		both.Wait()
		if p.plain != nil && !f.alike() && !upstreamWaited {
			f.possible.sample(p.client.in(t.upstream), *p.plain, batch)
		}
		if f.alike() || t.allows(f) {
			return f, true
		}
		if upstreamWaited || sluiceWaited {
			break
		}
	}
	return f, false
}

// compare returns the differences that nothing allows. The probes of one list run
// in turn, since under affinity one door's choice can change another's.
func (t *twins) compare(lists [][]probe) (differences []finding) {
	// Many requests are rightly dropped, so the first try is impatient. On a busy
	// machine it can be wrong, and only the second one counts as a difference.
	const impatient, enough = 60 * time.Millisecond, 10
	var mu sync.Mutex
	var group sync.WaitGroup
	for _, list := range lists {
		group.Go(func() {
			for _, p := range list {
				f, explained := t.try(p, impatient)
				if !explained {
					f, explained = t.try(p, 0)
				}
				mu.Lock()
				if t.probes++; strings.Contains(f.upstream.String(), " saw ") {
					t.served++
				}
				if !explained {
					differences = append(differences, f)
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
