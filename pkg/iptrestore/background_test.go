package iptrestore

import (
	"context"
	"fmt"
	"slices"
	"testing"
)

// pausedDriver stops each read of nat, before or after it asks the kernel,
// until the test lets it go on.
type pausedDriver struct {
	driver
	afterwards     bool
	paused, resume chan struct{}
}

func (d *pausedDriver) around(
	ctx context.Context, table string, read func() (snapshot, error),
) (s snapshot, err error) {
	if d.afterwards {
		s, err = read()
	}
	if table == "nat" {
		select {
		case d.paused <- struct{}{}:
			<-d.resume
		case <-d.resume:
		case <-ctx.Done():
		}
	}
	if !d.afterwards {
		s, err = read()
	}
	return s, err
}

func (d *pausedDriver) read(
	ctx context.Context, table string, keep func(string) bool, counters bool,
) (snapshot, error) {
	return d.around(ctx, table, func() (snapshot, error) { return d.driver.read(ctx, table, keep, counters) })
}

func (d *pausedDriver) readChains(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	return d.around(ctx, table, func() (snapshot, error) { return d.driver.readChains(ctx, table, names, counters) })
}

// duringScan starts a scan in the background, calls meanwhile in the midst of
// it, and returns it once it has ended.
func (b *fixture) duringScan(afterwards bool, meanwhile func()) *scan {
	d := &pausedDriver{b.w.driver, afterwards, make(chan struct{}), make(chan struct{})}
	b.w.driver = d
	for range 2 { // Neither the call that starts it waits, nor a later one.
		if found, err := b.w.Watch(b.Context()); len(found.Drift) > 0 || err != nil || b.w.watch.scan == nil {
			b.Fatalf("Watch gave %v and %v, or began no scan", found, err)
		}
	}
	<-d.paused
	meanwhile()
	close(d.resume)
	s := b.w.watch.scan
	<-s.done
	b.w.driver = d.driver
	return s
}

func TestWritesGoOnDuringAComparisonAndAreNoDrift(t *testing.T) {
	for name, afterwards := range map[string]bool{"read first": true, "written first": false} {
		t.Run(name, func(t *testing.T) {
			onBothBackends(t, func(b *fixture) {
				b.set(nat("T-XGONE"), dnat(5))
				b.seed()
				b.iptables("-t nat -F T-XB")
				b.w.RequestCompare()
				b.duringScan(afterwards, func() {
					b.set(top, "-j T-XA", "-j T-XNEW")
					b.set(nat("T-XA"), dnat(1))
					b.set(nat("T-XNEW"), dnat(6))
					b.w.Delete(nat("T-XGONE"))
					err := b.w.Apply(b.Context())
					b.must(err)
					err = b.w.Collect(b.Context())
					b.must(err)
				})
				<-b.w.Compared()
				found, err := b.w.Watch(b.Context())
				b.must(err)
				if fmt.Sprint(found.Drift) != "[nat T-XB was emptied]" || found.Comparing {
					b.Errorf("found %v", found)
				}
				b.writes()
				b.apply()
				b.expectWrites("*nat\n:T-XB - [0:0]\n-A T-XB " + dnat(3) + "\nCOMMIT\n")
				b.w.stopScan()
			})
		})
	}
}

func TestAWriteDuringAQuickCheckCausesNoFullRead(t *testing.T) {
	b := newFixture(t, NFT)
	b.seed()
	s := b.duringScan(false, func() {
		b.set(top, "-j T-XB")
		b.apply()
	})
	if s.err != nil || len(s.tables) > 0 {
		t.Errorf("it read %d whole tables: %v", len(s.tables), s.err)
	}
}

func TestDoubtFollowsOtherProgramsWrites(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		b.seed()
		b.watch(true)
		if possible, likely := b.w.driver.doubt(b.w); possible != (b.backend == Legacy) || likely {
			b.Errorf("after a comparison an edit is possible: %t, and likely: %t", possible, likely)
		}
		b.iptables("-t nat -D T-XA 1")
		b.watch(false)
		if possible, likely := b.w.driver.doubt(b.w); !possible || likely != (b.backend == Legacy) {
			b.Errorf("after a deletion an edit is possible: %t, and likely: %t", possible, likely)
		}
	})
}

func TestSummarize(t *testing.T) {
	flushed := []Drift{{Chain: top, flushed: true}, {Chain: nat("T-XA"), flushed: true}, {Chain: gate, flushed: true}}
	var edited []Drift
	for _, name := range []string{"T-XA", "T-XB", "T-XC", "T-XD", "T-XE"} {
		edited = append(edited, Drift{Chain: nat(name), What: chainEdited})
	}
	purpose := func(c Chain) string { return map[string]string{"T-XA": "web", "T-XB": "web"}[c.Name] }
	for want, found := range map[string][]Drift{
		"":                                       nil,
		"the filter and nat tables were flushed": flushed,
		"the filter table was flushed; web was edited":                         slices.Concat(edited[:2], flushed[2:]),
		"web was edited; nat T-XC was edited; nat T-XD was edited; and 1 more": edited,
	} {
		if got := Summarize(found, purpose); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
