package nftables

import (
	"fmt"
	"math"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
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

func TestRejectedServicesKeepTheirLastGoodRulesAndReturn(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1, 2), service(1, 3))

	n.session.poison = pod(66)
	n.write(service(0, 1, 2, 66), service(1, 4), service(2, 66), service(3, 5))
	if got := n.commit.Quarantined; len(got) != 2 || got[0].Service != "ns/s0" || got[1].Service != "ns/s2" {
		t.Errorf("in quarantine: %+v, want s0 and s2", got)
	}
	n.expect(0, 1, 2)
	n.expect(1, 4)
	n.expect(2)
	n.expect(3, 5)

	n.write(service(0, 2, 66))
	n.expect(0, 2)

	n.session.poison = netip.Addr{}
	n.until(func(r dataplane.Result) bool { return committed(r) && len(r.Commit.Quarantined) == 0 })
	n.expect(0, 2, 66)
	n.expect(2, 66)
}

func TestARejectedServiceHoldsUpNoStart(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))

	n.queue.set(service(0, 1, 66), service(1, 2))
	n.open(0)
	n.session.poison = pod(66)
	n.until(committed)
	n.expect(0, 1)
	n.expect(1, 2)
}

func TestAFailedWriteMayHaveCommitted(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))

	n.session.lie = true
	n.queue.set(service(0, 1, 2, 3))
	if failure := n.until(func(r dataplane.Result) bool { return r.Failure != nil }).Failure; failure.Cause != "system" {
		t.Errorf("the failure is %+v", failure)
	}
	n.session.lie = false
	if commit := n.write(service(0, 1)).Commit; !commit.Rescan || len(commit.Quarantined) > 0 {
		t.Errorf("the commit is %+v, want flows rescanned and nobody blamed", commit)
	}
	n.expect(0, 1)
}

// A user namespace cannot enlarge the socket's buffer.
func TestALargeWriteFitsASmallSocket(t *testing.T) {
	n := newNode(t)
	const services = 1000
	for i := range services {
		n.queue.set(service(i, span(15*i, 15)...))
	}
	n.open(100 << 10)
	if result := n.until(committed); result.Failure != nil {
		t.Error(result.Failure.Err)
	}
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
				n.queue.set(scheduled(i, each))
			}
			n.open(0)
			load := n.until(committed).Duration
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
