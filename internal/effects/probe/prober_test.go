package probe

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/report"
)

// network stands in for the endpoints, so that tests run on synctest's clock.
type network struct {
	mu      sync.Mutex
	faults  map[netip.AddrPort]error // context.DeadlineExceeded is silence.
	probes  []time.Time
	changes []netip.AddrPort
}

func (n *network) set(endpoint netip.AddrPort, fault error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults[endpoint] = fault
}

func (n *network) connect(ctx context.Context, endpoint netip.AddrPort) error {
	n.mu.Lock()
	n.probes = append(n.probes, time.Now())
	fault := n.faults[endpoint]
	n.mu.Unlock()
	if fault == context.DeadlineExceeded { //nolint:errorlint // It is the test's own marker.
		<-ctx.Done()
	}
	return fault
}

func (n *network) seen() ([]time.Time, []netip.AddrPort) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.probes), slices.Clone(n.changes)
}

// afterProbes returns just after count more probes were made.
func (n *network) afterProbes(count int) {
	before, _ := n.seen()
	for now := before; len(now) < len(before)+count; now, _ = n.seen() {
		time.Sleep(100 * time.Millisecond)
	}
	synctest.Wait()
}

func simulate(t *testing.T, cfg Config, test func(*testing.T, *Prober, *network)) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{faults: map[netip.AddrPort]error{}}
		cfg.Health = liveness.NewStore(func(target liveness.Target) {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.changes = append(n.changes, netip.AddrPortFrom(target.Addr, target.Port))
		})
		p := New(cfg)
		p.connect = n.connect
		go p.Run(klog.NewContext(t.Context(), klog.Logger{}))
		test(t, p, n)
	})
}

func endpoints(count int) []netip.AddrPort {
	var list []netip.AddrPort
	for i := range count {
		list = append(list, netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), uint16(1+i)))
	}
	return list
}

func service(name string) Service { return Service{Name: model.Name{Namespace: "ns", Name: name}} }

var one = endpoints(1)

func TestNewDeadEndpointGoesWithinNineSeconds(t *testing.T) {
	for _, fault := range []error{context.DeadlineExceeded, unix.ECONNREFUSED, unix.EHOSTUNREACH} {
		simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
			list := endpoints(200)
			for _, endpoint := range list[1:] {
				n.set(endpoint, fault)
			}
			p.Watch(service("api"), list, nil)
			time.Sleep(9 * time.Second)
			synctest.Wait()
			_, changes := n.seen()
			stats := p.Stats()
			if len(stats.Ejected) != 199 || stats.Ejections != 199 || len(changes) != 199 || p.ejected(list[0]) {
				t.Errorf("%v: %d ejected, %d counted, %d announced", fault, len(stats.Ejected), stats.Ejections,
					len(changes))
			}
		})
	}
}

func TestOnlyResultsInARowCount(t *testing.T) {
	simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
		p.Watch(service("api"), one, nil)
		for i, step := range []struct {
			fault   error
			probes  int
			ejected bool
		}{
			{unix.ECONNREFUSED, 2, false}, {nil, 1, false},
			{unix.EMFILE, 5, false}, {unix.EADDRNOTAVAIL, 5, false},
			{unix.ECONNREFUSED, 2, false}, {unix.ECONNREFUSED, 1, true},
			{unix.EMFILE, 5, true},
			{nil, 1, true}, {unix.ECONNREFUSED, 1, true}, {nil, 1, true}, {nil, 1, false},
		} {
			n.set(one[0], step.fault)
			n.afterProbes(step.probes)
			if got := p.ejected(one[0]); got != step.ejected {
				t.Fatalf("step %d: ejected is %v", i, got)
			}
		}
		if _, changes := n.seen(); !slices.Equal(changes, slices.Concat(one, one)) {
			t.Errorf("announced %v", changes)
		}
	})
}

func TestStats(t *testing.T) {
	simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
		n.set(one[0], unix.ECONNREFUSED)
		p.Watch(service("api"), one, nil)
		n.afterProbes(3)
		probes, _ := n.seen()
		want := Stats{Probed: 1, Ejections: 1, Ejected: []report.Ejection{{
			Service: "ns/api", Endpoint: one[0], Since: probes[2],
			Cause: report.FailsProbes, Error: "connection refused",
		}}}
		if diff := cmp.Diff(want, p.Stats(), cmpopts.EquateComparable(netip.AddrPort{})); diff != "" {
			t.Error(diff)
		}
	})
}

func TestLeftOutEndpointStaysOutUntilItAnswers(t *testing.T) {
	simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
		list := endpoints(2)
		alive, dead := list[0], list[1]
		n.set(dead, context.DeadlineExceeded)
		p.Watch(service("api"), list, list)
		if !p.ejected(alive) || !p.ejected(dead) {
			t.Fatal("they did not start out ejected")
		}
		time.Sleep(10 * time.Second)
		p.Watch(service("api"), list, list) // No longer first sight.
		if p.ejected(alive) || !p.ejected(dead) {
			t.Errorf("got %+v, want only %v out", p.Stats(), dead)
		}
	})
}

func TestForgottenEndpointIsNotProbed(t *testing.T) {
	simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
		n.set(one[0], unix.ECONNREFUSED)
		p.Watch(service("api"), one, nil)
		n.afterProbes(3)
		p.Watch(service("api"), nil, nil)
		time.Sleep(time.Hour)
		if probes, _ := n.seen(); len(probes) != 3 || p.ejected(one[0]) || len(p.services) != 0 {
			t.Errorf("%d probes, and %+v", len(probes), p.Stats())
		}
	})
}

func TestLargeServiceCannotCrowdOutASmallOne(t *testing.T) {
	simulate(t, Config{Limit: 10}, func(t *testing.T, p *Prober, n *network) {
		list := endpoints(103)
		for _, endpoint := range list {
			n.set(endpoint, unix.ECONNREFUSED)
		}
		check := func(want string) {
			t.Helper()
			time.Sleep(10 * time.Second)
			stats, ejected := p.Stats(), map[string]int{}
			for _, e := range stats.Ejected {
				ejected[e.Service]++
			}
			if got := fmt.Sprint(stats.Probed, ejected); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
		p.Watch(service("large"), list[:100], nil)
		check("10 map[ns/large:10]")
		p.Watch(service("small"), list[100:], nil)
		check("10 map[ns/large:7 ns/small:3]")
		if _, changes := n.seen(); len(changes) != 10+3+3 {
			t.Errorf("the endpoints that lost their place were not announced: %v", changes)
		}
		p.Watch(service("small"), nil, nil)
		check("10 map[ns/large:10]")
	})
}

func TestAnAddressIsProbedOnceForAllItsServices(t *testing.T) {
	simulate(t, Config{}, func(t *testing.T, p *Prober, n *network) {
		n.set(one[0], unix.ECONNREFUSED)
		p.Watch(service("a"), one, nil)
		p.Watch(service("b"), one, nil)
		n.afterProbes(3)
		if stats := p.Stats(); stats.Probed != 1 || len(stats.Ejected) != 2 {
			t.Errorf("got %+v", stats)
		}
		p.Watch(service("a"), nil, nil)
		if !p.ejected(one[0]) {
			t.Error("it came back when one Service let it go")
		}
	})
}

// Each target has a schedule of its own, so 5,000 of them model 5,000 nodes.
func TestRateOfFiveThousandNodes(t *testing.T) {
	simulate(t, Config{Limit: 5000}, func(t *testing.T, p *Prober, n *network) {
		start := time.Now()
		p.Watch(service("api"), endpoints(5000), nil)
		time.Sleep(5 * time.Minute)
		probes, _ := n.seen()
		rate := func(from, span int) int {
			index := func(second int) int {
				i, _ := slices.BinarySearchFunc(probes, start.Add(time.Duration(second)*time.Second), time.Time.Compare)
				return i
			}
			return (index(from+span) - index(from)) / span
		}
		for second := range 270 {
			if got := rate(second, 30); got >= 200 {
				t.Errorf("%d probes a second in the 30 s from second %d", got, second)
			}
			if got := rate(second, 10); second >= 30 && (got >= 200 || got < 130) {
				t.Errorf("%d probes a second in the 10 s from second %d", got, second)
			}
		}
	})
}
