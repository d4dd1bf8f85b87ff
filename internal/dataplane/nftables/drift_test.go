package nftables

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func (n *node) nft(commands string) {
	n.Helper()
	_, err := n.Run("nft", strings.ReplaceAll(commands, "TABLE", "ip kube-proxy"))
	n.must(err)
}

func (n *node) drift() *drift { return &n.plane.(*plane).drift }

func (n *node) check() []string {
	n.Helper()
	found, err := n.plane.Check(n.Context(), false)
	n.must(err)
	return found.Drift
}

// compareAll makes the comparison that is wanted, in small slices, and returns its findings and cost.
func (n *node) compareAll(between func()) (found []string, total time.Duration) {
	n.Helper()
	if found := n.check(); len(found) > 0 || !n.drift().wanted {
		n.Fatalf("the check found %q, and no reason to compare", found)
	}
	for {
		cost, err := n.drift().compareNext(100 * time.Microsecond)
		n.must(err)
		total += cost
		if !n.drift().comparing() {
			return n.check(), total
		}
		between()
		<-n.plane.Ready()
	}
}

func TestOnlyOtherProgramsCommitsPromptAComparison(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))
	otherFamily := kernel.NewBatch(kernel.Table{Family: ipfamily.IPv6, Name: "kube-proxy"})
	otherFamily.AddTable()
	commit := func() {
		_, err := n.session.Commit(otherFamily)
		n.must(err)
	}
	commit()
	n.write(service(0, 1, 2))
	if found := n.check(); len(found) > 0 || n.drift().wanted {
		t.Errorf("own commits gave the findings %q, or prompt a comparison", found)
	}

	commit() // It changes nothing now, and must not be taken for the next.
	n.nft("add table ip neighbour")
	if found, _ := n.compareAll(func() {}); len(found) > 0 {
		t.Errorf("a neighbour's table gave the findings %q", found)
	}
}

func TestAFlushIsFoundWithoutAComparison(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))
	for _, flush := range []string{"ruleset", "table TABLE", "chain TABLE services", "map TABLE service-ips"} {
		n.nft("flush " + flush)
		if len(n.check()) == 0 {
			t.Fatalf("flush %s went unnoticed", flush)
		}
		n.write()
		n.expect(0, 1)
	}
}

func TestAFlushThatFailsAWriteIsReported(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))
	n.nft("flush ruleset")
	n.set(service(0, 2))
	if _, err := n.apply(); err == nil {
		t.Fatal("the write worked")
	}
	n.write()
	n.expect(0, 2)
	if found := n.check(); !slices.Equal(found, []string{"the nftables table kube-proxy was deleted"}) {
		t.Errorf("the findings are %q", found)
	}
}

func TestAComparisonBetweenWritesFindsJustTheEdit(t *testing.T) {
	n := newNode(t)
	for i := range 50 {
		n.set(service(i, i))
	}
	n.open(0)
	n.write()
	round := 0
	churn := func() {
		round++
		n.write(service(50+round%7, span(round, round%11)...))
	}
	n.nft("add table ip neighbour")
	if found, _ := n.compareAll(churn); len(found) > 0 || round == 0 {
		t.Errorf("%d writes of its own gave the findings %q", round, found)
	}

	key, victim := "", 0
	for sample := n.drift().mirror.sets["service-ips"].sample; key == "" || strings.HasPrefix(sample, key); {
		victim++
		key = string(service(victim).ClusterIP.AsSlice())
	}
	n.nft(fmt.Sprintf("delete element TABLE service-ips { %s . tcp . 80 }", service(victim).ClusterIP))
	want := []string{`the nftables table kube-proxy was changed in the set "service-ips"`}
	if found, _ := n.compareAll(churn); !slices.Equal(found, want) {
		t.Errorf("the findings are %q, want %q", found, want)
	}
	n.write()
	n.expect(victim, victim)
}

func TestAnEditBeforeTheFirstWriteIsRepairedByIt(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))
	n.open(0)
	n.nft("flush map TABLE service-ips")
	n.write()
	n.expect(0, 1)
}

// BenchmarkDrift gives the CPU time of a comparison, and the time of a check beside a neighbour.
func BenchmarkDrift(b *testing.B) {
	n := newNode(b)
	for i := range 10_000 {
		n.set(service(i, span(15*i, 15)...))
	}
	n.open(0)
	n.write()
	var comparisons, checks time.Duration
	for i := 0; b.Loop(); i++ {
		n.nft(fmt.Sprint("add table ip neighbour", i))
		start := time.Now()
		n.check()
		checks += time.Since(start)
		_, cost := n.compareAll(func() {})
		comparisons += cost
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1000*comparisons.Seconds()/float64(b.N), "ms/comparison")
	b.ReportMetric(1000*checks.Seconds()/float64(b.N), "ms/check")
}

func TestAComparisonReadsTheTableBesideTheWrites(t *testing.T) {
	n := newNode(t)
	n.open(0)
	n.write(service(0, 1))
	n.nft("add table ip neighbour")
	n.check()
	_, err := n.drift().compareNext(time.Hour)
	n.must(err)
	n.write(service(0, 2), service(1, 3))
	<-n.plane.Ready()
	_, err = n.drift().compareNext(time.Hour)
	n.must(err)
	if found := n.check(); len(found) > 0 || n.drift().comparing() {
		t.Errorf("a write during the survey gave the findings %q, or the comparison goes on", found)
	}
}
