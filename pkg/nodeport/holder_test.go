package nodeport_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/nodeport"
)

func TestMain(m *testing.M) { nstest.Main(m) }

const patience = 30 * time.Second

func tcp(addr string) nodeport.Port {
	return nodeport.Port{Protocol: nodeport.TCP, Addr: netip.MustParseAddrPort(addr)}
}

func udp(addr string) nodeport.Port {
	return nodeport.Port{Protocol: nodeport.UDP, Addr: netip.MustParseAddrPort(addr)}
}

// newHolder returns a Holder and its log.
func newHolder(t testing.TB, cfg nodeport.Config) (*nodeport.Holder, fmt.Stringer) {
	t.Helper()
	log := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true)))
	h, err := nodeport.New(klog.NewContext(t.Context(), log), cfg)
	must(t, err)
	t.Cleanup(h.Close)
	return h, log.GetSink().(ktesting.Underlier).GetBuffer()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// visit connects and reads, and returns the error that ends this.
func visit(addr string) error {
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, err = conn.Read(make([]byte, 1))
	return err
}

func wantVisit(t *testing.T, addr string, want error) {
	t.Helper()
	if err := visit(addr); !errors.Is(err, want) {
		t.Fatalf("visit %s: got %v, want %v", addr, err, want)
	}
}

// taken reports whether a server that sets SO_REUSEADDR fails to bind the port.
func taken(t *testing.T, port nodeport.Port) bool {
	t.Helper()
	kind := map[nodeport.Protocol]int{nodeport.TCP: unix.SOCK_STREAM, nodeport.UDP: unix.SOCK_DGRAM}[port.Protocol]
	family, addr := unix.AF_INET, unix.Sockaddr(&unix.SockaddrInet4{Port: int(port.Addr.Port())})
	if port.Addr.Addr().Is6() {
		family, addr = unix.AF_INET6, &unix.SockaddrInet6{Port: int(port.Addr.Port())}
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(fd)
	must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	err = unix.Bind(fd, addr)
	if errors.Is(err, unix.EADDRINUSE) {
		return true
	}
	must(t, err)
	return false
}

func descriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func limitDescriptors(t *testing.T, n uint64) (restore func()) {
	t.Helper()
	var old unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: n, Max: old.Max}))
	restore = func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) }
	t.Cleanup(restore)
	return restore
}

func TestPortIsHeldFromReserveToRelease(t *testing.T) {
	for _, port := range []nodeport.Port{
		tcp("0.0.0.0:30000"), udp("0.0.0.0:30000"), tcp("[::]:30000"), udp("[::]:30000"),
		tcp("192.0.2.1:30000"), udp("[2001:db8::1]:30000"), // These are not assigned.
	} {
		t.Run(port.String(), func(t *testing.T) {
			h, _ := newHolder(t, nodeport.Config{})
			steps := []func(nodeport.Port){h.Reserve, h.Reserve, h.Listen, h.Listen, h.Pause, h.Pause, h.Listen}
			for i, step := range steps {
				step(port)
				if stats := h.Stats(); !taken(t, port) || stats.Held != 1 || stats.Busy != nil {
					t.Fatalf("not held after step %d: %+v", i, stats)
				}
			}
			h.Release(port)
			if taken(t, port) || h.Stats().Held != 0 {
				t.Fatal("still held after Release")
			}
		})
	}
}

func TestOnlyAListeningPortAccepts(t *testing.T) {
	hits := make(chan nodeport.Port, 1)
	h, _ := newHolder(t, nodeport.Config{OnHit: func(p nodeport.Port, _ int) { hits <- p }})
	port := tcp("0.0.0.0:30000")
	h.Reserve(port)
	for range 3 {
		wantVisit(t, "127.0.0.1:30000", unix.ECONNREFUSED)
		h.Listen(port)
		wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
		if got := <-hits; got != port {
			t.Fatalf("hit on %v, want %v", got, port)
		}
		wantVisit(t, "[::1]:30000", unix.ECONNREFUSED)
		h.Pause(port)
	}
	if stats := h.Stats(); stats.Hits != 3 {
		t.Errorf("got %+v, want 3 hits", stats)
	}
}

func TestIPv6DoesNotCoverIPv4(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("[::]:30000"))
	wantVisit(t, "[::1]:30000", unix.ECONNRESET)
	wantVisit(t, "127.0.0.1:30000", unix.ECONNREFUSED)
}

func TestHitsLeaveNoSocket(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("0.0.0.0:30000"))
	before := descriptors(t)
	for range 1000 {
		wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
	}
	if hits := h.Stats().Hits; hits != 1000 {
		t.Errorf("%d hits, want 1000", hits)
	}
	sockets, err := os.ReadFile("/proc/self/net/tcp")
	must(t, err)
	if n := strings.Count(string(sockets), fmt.Sprintf(":%04X ", 30000)); n != 1 || descriptors(t) != before {
		t.Errorf("%d descriptors after %d, and sockets besides the listener:\n%s", descriptors(t), before, sockets)
	}
}

func TestDatagramsCountOnlyWhileListening(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{})
	port := udp("0.0.0.0:30000")
	h.Reserve(port)
	conn, err := net.Dial("udp", "127.0.0.1:30000")
	must(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("early"))
	must(t, err)
	h.Listen(port)
	for i, size := range []int{0, 1, 1400} {
		_, err = conn.Write(make([]byte, size))
		must(t, err)
		eventually(t, "the datagram is counted", func() bool { return h.Stats().Hits == uint64(i+1) })
	}
}

func TestModes(t *testing.T) {
	for name, held := range map[string]bool{"reserve": true, "off": false} {
		h, _ := newHolder(t, nodeport.Config{Mode: nodeport.Mode(name)})
		port := tcp("0.0.0.0:30000")
		h.Listen(port)
		wantVisit(t, "127.0.0.1:30000", unix.ECONNREFUSED)
		if got := taken(t, port); got != held {
			t.Errorf("%s: held is %v", name, got)
		}
		h.Pause(port)
		h.Release(port)
	}
	_, err := nodeport.New(t.Context(), nodeport.Config{Mode: "on"})
	if err == nil || !strings.Contains(err.Error(), `"on"`) {
		t.Errorf("an unknown mode gave %v", err)
	}
}

func TestPortsThatCannotBeHeld(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(nodeport.Port{Protocol: "sctp", Addr: netip.MustParseAddrPort("0.0.0.0:30000")})
	h.Listen(tcp("0.0.0.0:0"))
	h.Listen(nodeport.Port{Protocol: nodeport.TCP})
	if stats := h.Stats(); stats.Held != 0 || len(stats.Busy) != 3 {
		t.Errorf("got %+v, want three failures", stats)
	}
}

func TestReleasedBusyPortIsNotRetried(t *testing.T) {
	first, _ := newHolder(t, nodeport.Config{})
	second, _ := newHolder(t, nodeport.Config{Grace: time.Nanosecond})
	dropped, kept := tcp("0.0.0.0:30000"), tcp("0.0.0.0:30001")
	for _, h := range []*nodeport.Holder{first, second} {
		h.Reserve(dropped)
		h.Reserve(kept)
	}
	second.Release(dropped)
	first.Close()
	eventually(t, "the other port is held", func() bool { return second.Stats().Busy == nil })
	if taken(t, dropped) || !taken(t, kept) {
		t.Errorf("got %+v, want only %v held", second.Stats(), kept)
	}
}

func TestDescriptorBudget(t *testing.T) {
	limitDescriptors(t, 1024)
	h, log := newHolder(t, nodeport.Config{})
	port := func(i int) nodeport.Port { return tcp(fmt.Sprint("0.0.0.0:", 30000+i)) }
	for i := range 2768 {
		h.Listen(port(i))
	}
	if stats := h.Stats(); stats.Held != 768 || stats.LeftOut != 2000 || stats.Busy != nil {
		t.Fatalf("got %+v, want 768 held and 2000 left out", stats)
	}
	wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
	for i := range 2767 {
		h.Release(port(i))
	}
	wantVisit(t, "127.0.0.1:32767", unix.ECONNRESET)
	if stats := h.Stats(); stats.Held != 1 || stats.LeftOut != 0 || strings.Count(log.String(), "Too few") != 1 {
		t.Errorf("got %+v, and log:\n%s", stats, log)
	}
}

func TestHitIsClosedWhenNoDescriptorIsLeft(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("0.0.0.0:30000"))
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	must(t, err)
	defer unix.Close(client)

	restore := limitDescriptors(t, 0)
	err = unix.Connect(client, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: 30000})
	if !errors.Is(err, unix.EINPROGRESS) {
		t.Fatalf("connect: %v", err)
	}
	eventually(t, "the client is reset", func() bool {
		_, err := unix.Read(client, make([]byte, 1))
		return errors.Is(err, unix.ECONNRESET)
	})
	restore()
	eventually(t, "the hit is counted", func() bool { return h.Stats().Hits == 1 })
	wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
}

func TestPortPassesOnWhileChildrenAreForked(t *testing.T) {
	var stop atomic.Bool
	forked := make(chan error)
	go func() {
		var err error
		for err == nil && !stop.Load() {
			err = exec.Command("true").Run()
		}
		forked <- err
	}()
	defer func() { stop.Store(true); must(t, <-forked) }()

	a, _ := newHolder(t, nodeport.Config{})
	b, _ := newHolder(t, nodeport.Config{})
	port := tcp("0.0.0.0:30000")
	for range 200 {
		a.Listen(port)
		eventually(t, "the port has passed", func() bool { return a.Stats().Held == 1 })
		a.Release(port)
		wantVisit(t, "127.0.0.1:30000", unix.ECONNREFUSED)
		a, b = b, a
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	before := descriptors(t)
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("0.0.0.0:30000"))
	h.Listen(tcp("127.0.0.1:30000")) // Busy.
	h.Reserve(udp("0.0.0.0:30000"))
	h.Close()
	h.Listen(tcp("0.0.0.0:30001"))
	if after := descriptors(t); after != before {
		t.Errorf("%d descriptors, were %d", after, before)
	}
}
