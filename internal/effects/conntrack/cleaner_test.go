package conntrack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	ct "github.com/ti-mo/conntrack"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestMain(m *testing.M) { nstest.Main(m) }

const (
	tcp = unix.IPPROTO_TCP
	udp = unix.IPPROTO_UDP
)

// rig is a running Cleaner over the kernel's table, which starts out empty.
type rig struct {
	*Cleaner
	t               testing.TB
	kernel          *ct.Conn
	ipv6            bool
	clients         uint32
	passes, deleted atomic.Int64

	a, b, c     netip.AddrPort // Endpoints, in order.
	vip, node   netip.Addr
	dns, web    Frontend
	stay, leave []ct.Flow
}

func newRig(t testing.TB, ipv6 bool) *rig {
	kernel, err := ct.Dial(nil)
	must(t, err)
	must(t, kernel.Flush())
	r := &rig{t: t, kernel: kernel, ipv6: ipv6}
	r.a = netip.AddrPortFrom(r.addr(1), 8080)
	r.b = netip.AddrPortFrom(r.addr(2), 8080)
	r.c = netip.AddrPortFrom(r.addr(3), 8080)
	r.vip, r.node = r.addr(10), r.addr(11)
	r.dns, r.web = Frontend{udp, r.vip, 53}, Frontend{tcp, r.vip, 80}
	family := ipfamily.IPv4
	if ipv6 {
		family = ipfamily.IPv6
	}
	r.Cleaner = New(t.Context(), Config{Family: family, OnPass: func(deleted int, _ time.Duration, err error) {
		if err != nil {
			t.Errorf("pass: %v", err)
		}
		r.deleted.Add(int64(deleted))
		r.passes.Add(1)
	}})
	r.SetNodePortAddresses([]netip.Addr{r.node})
	var running sync.WaitGroup
	running.Go(func() { r.Run(t.Context()) })
	t.Cleanup(func() { running.Wait(); kernel.Close() })
	return r
}

func bothFamilies(t *testing.T, test func(*rig)) {
	for _, ipv6 := range []bool{false, true} {
		t.Run(fmt.Sprint("ipv6=", ipv6), func(t *testing.T) { test(newRig(t, ipv6)) })
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func list(endpoints ...netip.AddrPort) []netip.AddrPort { return endpoints }

func (r *rig) addr(n uint32) netip.Addr {
	if r.ipv6 {
		return netip.AddrFrom16([16]byte{0: 0xfd, 13: byte(n >> 16), 14: byte(n >> 8), 15: byte(n)})
	}
	return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
}

func replied(f *ct.Flow) { f.Status |= ct.StatusSeenReply }

// flow makes an entry from a new client to dst, translated to backend unless that is zero.
func (r *rig) flow(dst Frontend, backend netip.AddrPort, options ...func(*ct.Flow)) ct.Flow {
	r.t.Helper()
	r.clients++
	f := ct.NewFlow(dst.Protocol, ct.StatusConfirmed, r.addr(1000+r.clients), dst.Addr, 40000, dst.Port, 3600, 0)
	if backend.IsValid() {
		f.TupleReply.IP.SourceAddress, f.TupleReply.Proto.SourcePort = backend.Addr(), backend.Port()
	}
	for _, option := range options {
		option(&f)
	}
	must(r.t, r.kernel.Create(f))
	return f
}

var untranslated netip.AddrPort

func (r *rig) stays(flows ...ct.Flow)  { r.stay = append(r.stay, flows...) }
func (r *rig) leaves(flows ...ct.Flow) { r.leave = append(r.leave, flows...) }

// check commits, waits until the Cleaner is at rest, and looks for the flows.
func (r *rig) check() {
	r.t.Helper()
	r.Commit()
	for deadline := time.Now().Add(time.Minute); r.passDue(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatal("the cleaner does not come to rest")
		}
	}
	entries := r.entries()
	for i, f := range slices.Concat(r.stay, r.leave) {
		if got, want := entries[f.TupleOrig], i < len(r.stay); got != want {
			r.t.Errorf("flow %v, replies %v: exists is %v", f.TupleOrig, f.TupleReply, got)
		}
	}
	r.stay, r.leave = nil, nil
}

// entries returns the original tuples in the kernel's table.
func (r *rig) entries() map[ct.Tuple]bool {
	flows, err := r.kernel.Dump(nil)
	must(r.t, err)
	tuples := map[ct.Tuple]bool{}
	for _, f := range flows {
		tuples[f.TupleOrig] = true
	}
	return tuples
}

func (r *rig) exists(f ct.Flow) bool { return r.entries()[f.TupleOrig] }

func TestFirstPassExaminesEverything(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		empty, sctp := Frontend{udp, r.vip, 54}, Frontend{unix.IPPROTO_SCTP, r.vip, 53}
		r.stays(
			r.flow(r.dns, r.a), r.flow(r.dns, r.c, replied),
			r.flow(r.web, r.a), r.flow(r.web, r.b, replied), r.flow(r.web, untranslated, replied),
			r.flow(Frontend{tcp, r.vip, 53}, r.b), r.flow(Frontend{udp, r.vip, 80}, r.b),
			r.flow(Frontend{udp, r.addr(99), 53}, r.b),
		)
		r.leaves(
			r.flow(r.dns, r.b), r.flow(r.dns, r.b, replied), r.flow(r.dns, untranslated),
			r.flow(r.dns, netip.AddrPortFrom(r.a.Addr(), 9090)),
			r.flow(r.dns, r.b, func(f *ct.Flow) { f.Zone = 7 }),
			r.flow(empty, r.a), r.flow(r.web, r.b), r.flow(r.web, untranslated),
		)
		for _, f := range []Frontend{r.dns, r.web, sctp} {
			r.Set(f, list(r.a, r.c))
		}
		r.Set(empty, nil)
		r.check()
		if got := r.deleted.Load(); got != 8 {
			r.t.Errorf("reported %d deletions, want 8", got)
		}
	})
}

func TestEndpointsLeave(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		r.Set(r.dns, list(r.a, r.b))
		r.check()

		toA := r.flow(r.dns, r.a, replied)
		r.stays(toA, r.flow(r.dns, r.c)) // c is in the rules, but not yet in Set.
		r.leaves(r.flow(r.dns, r.b, replied))
		r.Set(r.dns, list(r.a))
		r.check()

		r.leaves(toA)
		r.Set(r.dns, nil)
		r.check()

		r.leaves(r.flow(r.dns, untranslated))
		r.Set(r.dns, list(r.a))
		r.check()
	})
}

// A pass that examines all of a frontend's flows meets those to an endpoint that
// is in the kernel already, and that the Cleaner has not been told of.
func TestFlowsOfAWriteUnderWayStay(t *testing.T) {
	for name, examineAll := range map[string]func(*rig){
		"new frontend": func(r *rig) { r.check(); r.Set(r.dns, list(r.a)) },
		"repair":       func(r *rig) { r.Set(r.dns, list(r.a)); r.check(); r.Rescan() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, false)
			first := r.Writing()
			examineAll(r)
			fresh, stale := r.flow(r.dns, r.b), r.flow(r.dns, r.c)
			r.stays(fresh)
			r.leaves(r.flow(r.dns, untranslated))
			r.check()

			// The next write has begun by then, as in churn. It delays no judgement of the first.
			r.Writing()
			r.Set(r.dns, list(r.a, r.b))
			first()
			r.stays(fresh)
			r.leaves(stale)
			r.check()
		})
	}
}

func TestManyPortsChangeAtOnce(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		r.check()
		for port := range uint16(2 * maxPortFilters) {
			f := Frontend{udp, r.vip, 1000 + port}
			r.stays(r.flow(f, r.a))
			r.leaves(r.flow(f, untranslated))
			r.Set(f, list(r.a))
		}
		r.check()
	})
}

func TestRemovedFrontend(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		// This one was learnt from adopted rules.
		vanished := Frontend{udp, r.vip, 54}
		r.leaves(r.flow(vanished, r.a))
		r.stays(r.flow(vanished, r.c), r.flow(vanished, untranslated))
		r.Remove(vanished, list(r.a))
		r.Set(r.dns, list(r.a))
		r.check()

		// Two changes share a pass.
		r.leaves(r.flow(r.dns, r.a), r.flow(r.dns, r.b))
		r.stays(r.flow(r.dns, r.c))
		r.Set(r.dns, list(r.b))
		r.Remove(r.dns, list(r.b))
		r.check()

		if n := len(r.serving) + len(r.changes); n != 0 {
			r.t.Errorf("%d frontends are remembered", n)
		}
	})
}

func TestNodePortMatchesOnlyItsAddresses(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		on := func(addr netip.Addr) Frontend { return Frontend{udp, addr, 30053} }
		other := r.flow(on(r.addr(99)), untranslated)
		r.stays(other, r.flow(on(r.node), r.a), r.flow(on(r.node), r.c))
		r.leaves(r.flow(on(r.node), r.b), r.flow(on(r.node), untranslated))
		r.Set(on(netip.Addr{}), list(r.a))
		r.Set(on(r.node), list(r.c)) // An externalIP on the same address and port.
		r.check()

		r.leaves(other)
		r.SetNodePortAddresses([]netip.Addr{r.node, r.addr(99)})
		r.check()
	})
}

func TestLoopbackStandsForItsRange(t *testing.T) {
	r := newRig(t, false)
	r.leaves(r.flow(Frontend{udp, netip.MustParseAddr("127.3.2.1"), 30053}, r.b))
	r.SetNodePortAddresses([]netip.Addr{netip.MustParseAddr("127.0.0.1")})
	r.Set(Frontend{Protocol: udp, Port: 30053}, list(r.a))
	r.check()
}

func TestHarmlessChangesCostNoPass(t *testing.T) {
	r := newRig(t, false)
	r.Set(r.dns, list(r.b))
	r.check()
	beganWithoutRules := r.flow(r.dns, untranslated)

	r.Set(r.dns, list(r.a, r.b, r.c))
	r.Set(Frontend{unix.IPPROTO_SCTP, r.vip, 53}, list(r.a))
	r.Remove(r.web, nil)
	r.SetNodePortAddresses([]netip.Addr{r.node})
	if r.passDue() {
		t.Error("a pass is pending")
	}

	r.leaves(beganWithoutRules)
	r.Rescan()
	r.check()
}

func TestEntryThatAppearsJustAfterThePass(t *testing.T) {
	s := newState()
	f, old := Frontend{udp, netip.MustParseAddr("10.0.0.1"), 53}, netip.MustParseAddrPort("10.1.0.1:53")
	late := flow{protocol: udp, dst: netip.AddrPortFrom(f.Addr, f.Port), backend: old}
	start := time.Now()
	s.Remove(f, list(old))
	s.passed(start.Add(lateEntryDelay / 2))
	if !s.passDue() || !s.stale(late) {
		t.Error("the change was forgotten after an early pass")
	}
	s.passed(time.Now().Add(lateEntryDelay))
	if s.passDue() || s.stale(late) {
		t.Error("the change is remembered after a late pass")
	}
}

// replace makes a successor with another id. Ids are derived from an entry's
// place in memory, so a second flow is there to take the old place.
func (r *rig) replace(f ct.Flow) error {
	id := func() uint32 {
		flows, err := r.kernel.Dump(nil)
		must(r.t, err)
		return flows[slices.IndexFunc(flows, func(other ct.Flow) bool { return other.TupleOrig == f.TupleOrig })].ID
	}
	old := id()
	for range 100 {
		must(r.t, r.kernel.Delete(f))
		r.flow(r.web, r.a)
		must(r.t, r.kernel.Create(f))
		if id() != old {
			return nil
		}
	}
	return errors.New("every successor has the same id")
}

func TestEntriesThatChangeDuringTheDump(t *testing.T) {
	for name, test := range map[string]struct {
		protocol uint8
		change   func(*rig, ct.Flow) error
		remains  bool
	}{
		"handshake completes": {tcp, func(r *rig, f ct.Flow) error { replied(&f); return r.kernel.Update(f) }, true},
		"entry expires":       {tcp, func(r *rig, f ct.Flow) error { return r.kernel.Delete(f) }, false},
		"entry is replaced":   {udp, (*rig).replace, true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, false)
			entry := r.flow(Frontend{test.protocol, r.vip, 80}, r.a)
			change := sync.OnceFunc(func() { must(t, test.change(r, entry)) })
			kernel := table{family: unix.AF_INET}
			defer kernel.close()
			deleted, err := kernel.sweep(t.Context(), []filter{{protocol: test.protocol}}, func(f flow) bool {
				change()
				return !f.replied
			})
			if err != nil || deleted != 0 || r.exists(entry) != test.remains {
				t.Errorf("deleted %d, error %v, exists is %v", deleted, err, r.exists(entry))
			}
		})
	}
}

func TestLongDumpMissesNothing(t *testing.T) {
	r := newRig(t, false)
	for range 2500 {
		r.stays(r.flow(r.dns, r.a))
		r.leaves(r.flow(r.dns, r.b))
	}
	r.Set(r.dns, list(r.a))
	r.check()
}

func TestFailedPassKeepsItsWork(t *testing.T) {
	r := newRig(t, false)
	entry := r.flow(r.dns, r.b)
	results := make(chan error, 100)
	c := New(t.Context(), Config{OnPass: func(_ int, _ time.Duration, err error) { results <- err }})
	must(t, c.table.dumps.Open())
	must(t, c.table.dumps.Close())
	var running sync.WaitGroup
	running.Go(func() { c.Run(t.Context()) })
	t.Cleanup(running.Wait)

	c.Set(r.dns, list(r.a))
	c.Commit()
	if first, second := <-results, <-results; first == nil || second != nil || r.exists(entry) {
		t.Errorf("passes gave %v and %v, exists is %v", first, second, r.exists(entry))
	}
}

func TestStoppingLeavesNoWorkBehind(t *testing.T) {
	r := newRig(t, false)
	flow := r.flow(r.dns, r.a)
	stopping := New(t.Context(), Config{})
	stopping.Remove(r.dns, list(r.a))
	stopping.commit() // With no wake-up, as while passes rest.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	stopping.Run(ctx)
	if r.entries()[flow.TupleOrig] {
		t.Error("the flow of a removed frontend stays")
	}
}
