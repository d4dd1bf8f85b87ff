package nftables

import (
	"flag"
	"testing"

	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/model"
)

var benchServices = flag.Int("services", 10_000, "size of the cluster in BenchmarkChange")

// ways has the edits that make a Service choose its endpoints in each way.
var ways = []struct {
	name string
	edit func(*model.Resolved)
}{
	{"random", func(*model.Resolved) {}},
	{"round-robin", func(r *model.Resolved) { r.Scheduler = model.RoundRobin }},
	{"affinity", func(r *model.Resolved) { r.Service.AffinitySeconds = 10800 }},
}

func edited(edit func(*model.Resolved), number, endpoints int) *model.Resolved {
	r := service(number, span(16*number, endpoints)...)
	edit(r)
	return r
}

// A new rule or verdict would make the kernel check the whole table.
func TestAnEndpointIsDataInEveryWay(t *testing.T) {
	for _, way := range ways {
		n := newNode(t)
		n.open(0)
		n.write(edited(way.edit, 0, 14))
		n.set(edited(way.edit, 0, 15))
		if delta := n.plane.(*plane).delta(n.pending()); delta.reroutes() || len(delta.written) > 0 {
			t.Errorf("%s: one more endpoint writes the chains %v, or a verdict", way.name, delta.written)
		}
		n.write(edited(way.edit, 0, 1))
		n.expect(0, 0)
	}
}

func TestWhichChangesWaitForPacketsOrWriteRulesFirst(t *testing.T) {
	withNodePort := func(r *model.Resolved) { r.Ports[0].NodePort = 30080 }
	withBoth := func(r *model.Resolved) { r.Ports[0].NodePort, r.Service.AffinitySeconds = 30080, 60 }
	plain, inTurn := ways[0].edit, ways[1].edit
	local := func(endpoints int) func(*model.Resolved) {
		return func(r *model.Resolved) {
			withNodePort(r)
			r.Service.ExternalLocal, r.Ports[0].Local = true, r.Ports[0].Cluster[:endpoints]
		}
	}
	n := newNode(t)
	n.open(0)
	n.write(edited(plain, 0, 2))
	for _, step := range []struct {
		name                string
		next                *model.Resolved
		strands, rulesFirst bool
	}{
		{"more endpoints", edited(plain, 0, 9), false, false},
		{"no endpoints", edited(plain, 0, 0), false, false},
		{"endpoints again", edited(plain, 0, 2), false, false},
		{"a NodePort", edited(withNodePort, 0, 2), true, false},
		{"more endpoints behind it", edited(withNodePort, 0, 9), false, false},
		{"no NodePort", edited(plain, 0, 9), true, false},
		{"the unused chain with other rules", edited(withBoth, 0, 9), true, true},
		{"round-robin", edited(inTurn, 0, 9), true, false},
		{"a Local policy", edited(local(1), 0, 9), false, true},
		{"no endpoint here", edited(local(0), 0, 9), true, false},
	} {
		n.set(step.next)
		d := n.plane.(*plane).delta(n.pending())
		if d.strands != step.strands || d.rulesFirst != step.rulesFirst {
			t.Errorf("%s: strands is %t and rulesFirst %t", step.name, d.strands, d.rulesFirst)
		}
		n.write()
	}
}

// The rules of the old route mark for masquerading, and must do so until the verdict changes.
func TestARoundRobinPortKeepsItsOldRouteWhileItGainsANodePort(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(edited(ways[1].edit, 0, 2))
	exposed := edited(ways[1].edit, 0, 2)
	exposed.Ports[0].NodePort = 30080
	n.set(exposed)
	for _, r := range n.plane.(*plane).delta(n.pending()).rewrites {
		t.Errorf("%s is rewritten", r.Name)
	}
	n.write()
	n.expect(0, 0, 1)
}

func TestANewServiceIsOneTransactionInEveryWay(t *testing.T) {
	for _, way := range ways {
		n := newNode(t)
		n.open(0)
		n.write(service(0, 0))
		if cost := n.write(edited(way.edit, 1, 1)); cost.Transactions != 1 {
			t.Errorf("%s: %d transactions", way.name, cost.Transactions)
		}
		n.expect(1, 16)
	}
}

func TestAnEmptyServiceIsData(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 0))
	n.set(service(1))
	n.change.Plan = n.plan.Snapshot()
	for f := range n.plan.Frontends() {
		n.change.Frontends[f] = true
	}
	for set, delta := range n.plane.(*plane).delta(n.change).sets {
		if set.Verdicts && len(delta.add) > 0 {
			t.Errorf("it adds a verdict to %s", set.Name)
		}
	}
	n.write()
	n.expect(1)
}

func TestServicesWithAffinityShareTheirChains(t *testing.T) {
	n := newNode(t)
	n.open(0)
	add := func(first int) int {
		for _, number := range span(first, 1500) {
			n.set(edited(ways[2].edit, number, 1))
		}
		n.write()
		return len(n.plane.(*plane).mirror.chains)
	}
	if before, after := add(0), add(1500); after != before {
		t.Errorf("twice the Services have %d chains in place of %d", after, before)
	}
	n.expect(7, 16*7)
	n.expect(2999, 16*2999)
}

// BenchmarkChange times one write among Services of 15 endpoints that all choose in one way.
func BenchmarkChange(b *testing.B) {
	for _, way := range ways {
		b.Run(way.name, func(b *testing.B) {
			n, next := newNode(b), *benchServices
			for number := range next {
				n.set(edited(way.edit, number, 15))
			}
			n.open(0)
			n.write()
			measure := func(name string, change func(i int) *model.Resolved) {
				b.Run(name, func(b *testing.B) {
					cpu := cputime.Of(func() {
						for i := 0; b.Loop(); i++ {
							n.write(change(i))
						}
					})
					b.ReportMetric(float64(cpu)/float64(b.N), "cpu-ns/op")
				})
			}
			measure("endpoint", func(i int) *model.Resolved { return edited(way.edit, 0, 14+i%2) })
			measure("service", func(int) *model.Resolved {
				next++
				return edited(way.edit, next, 15)
			})
		})
	}
}
