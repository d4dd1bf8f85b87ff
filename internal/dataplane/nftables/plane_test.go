package nftables

import (
	"fmt"
	"maps"
	"math"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

func TestMostChangesAreOneTransactionAndSpreadEvenly(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, span(1, 16)...))
	for _, size := range []int{9, 13} {
		if result := n.write(service(0, span(1, size)...)); result.Transactions != 1 {
			t.Errorf("going to %d endpoints took %d transactions", size, result.Transactions)
		}
		const each = 400
		counts := n.spread(0, each*size)
		for e, got := range counts {
			if math.Abs(float64(got-each)) > 6*math.Sqrt(each) || len(counts) != size {
				t.Errorf("%v, one of %d, got %d connections, want about %d", e, len(counts), got, each)
			}
		}
	}
}

func TestATrialFindsARejectedServiceAmongMoreThanFitOneTransaction(t *testing.T) {
	n := newNode(t)
	n.open(100 << 10)
	n.write(service(0, 1))
	var services []*model.Resolved
	for i := range 500 {
		services = append(services, service(i, span(100, 15)...))
	}
	n.must(n.try(services...))
	n.session.poison = pod(66)
	if err := n.try(append(services, service(500, 66))...); dataplane.CauseOf(err) != dataplane.Rejected {
		t.Errorf("got %v, want a rejection", err)
	}
	n.expect(0, 1)
}

func TestAFailedWriteMayHaveCommitted(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))

	n.session.lie = true
	n.set(service(0, 1, 2, 3), service(1, 4))
	if _, err := n.apply(); err == nil || dataplane.CauseOf(err) != dataplane.System {
		t.Fatalf("got %v", err)
	}
	found, err := n.plane.Read(t.Context())
	n.must(err)
	if len(found.Endpoints[plan.Frontend{Addr: service(1).ClusterIP, Port: 80, Protocol: model.TCP}]) != 1 {
		t.Errorf("the kernel is said to have %v", found.Endpoints)
	}

	// The reconciler forgets a frontend that came and went between two commits.
	n.session.lie = false
	n.plan.Set(service(1).Service.Name, nil)
	n.plan.Touched()
	maps.DeleteFunc(n.change.Frontends, func(f plan.Frontend, _ bool) bool { return f.Addr == service(1).ClusterIP })
	n.write(service(0, 1))
	n.expect(0, 1)
	if got := n.plane.(*plane).mirror.sets["service-ips"].elements; got != 1 {
		t.Errorf("the kernel has %d frontends, want 1", got)
	}
}

// A user namespace cannot enlarge the socket's buffer.
func TestALargeWriteFitsASmallSocket(t *testing.T) {
	n := newNode(t)
	const services = 1000
	for i := range services {
		n.set(service(i, span(15*i, 15)...))
	}
	n.open(100 << 10)
	n.write()
	n.expect(0, span(0, 15)...)
	n.expect(services-1, span(15*(services-1), 15)...)
}

func TestAFullAffinityMapStillServes(t *testing.T) {
	n := newNode(t)
	sticky := service(0, 1, 2)
	sticky.Service.AffinitySeconds = 3600
	n.open(0)
	n.write(sticky)

	// One of the sets is enough. The client is none of those in it.
	set, batch := layout.New(policy.Family).MemoryOf(sticky).High, kernel.NewBatch(n.plane.(*plane).table)
	entries := make([]kernel.Entry, layout.AffinityCapacity)
	for i := range entries {
		entries[i].Key, entries[i].Left = string(ruleset.Bytes{}.Addr(address(13, i)).Addr(pod(1))), time.Hour
	}
	batch.AddEntries(&set.Set, entries)
	_, err := n.session.Commit(batch)
	n.must(err)
	n.expect(0, 1, 2)
}

// BenchmarkPlane needs no API server, and so reaches sizes that etcd does not.
func BenchmarkPlane(b *testing.B) {
	const each = 15
	for _, c := range []struct {
		services  int
		scheduler model.Scheduler
	}{{10_000, model.Random}, {50_000, model.Random}, {10_000, model.RoundRobin}, {10_000, model.SourceHash}} {
		b.Run(fmt.Sprint(c.services, "x", each, "-", c.scheduler), func(b *testing.B) {
			n := newNode(b)
			scheduled := func(number, size int) *model.Resolved {
				r := service(number, span(each*number, size)...)
				r.Scheduler = c.scheduler
				return r
			}
			for i := range c.services {
				n.set(scheduled(i, each))
			}
			n.open(0)
			load := n.write().Duration
			var changes float64
			for i := 0; b.Loop(); i++ {
				changes += n.write(scheduled(i/2%c.services, each-1+i%2)).Duration.Seconds()
			}
			b.ReportMetric(0, "ns/op") // It has the rests between writes.
			b.ReportMetric(load.Seconds(), "s/load")
			b.ReportMetric(1000*changes/float64(b.N), "ms/change")
		})
	}
}

// BenchmarkFirstWrite gives the time to fill an empty kernel with 10,000 Services of 15 endpoints.
func BenchmarkFirstWrite(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		n := newNode(b)
		for i := range 10_000 {
			n.set(service(i, span(15*i, 15)...))
		}
		n.open(0)
		b.StartTimer()
		n.write()
	}
}
