package probe

import (
	"context"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nstest"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestServerNeverSeesAProbe(t *testing.T) {
	for _, addr := range []string{"127.0.0.1:6443", "[::1]:6443"} {
		server, err := net.Listen("tcp", addr)
		must(t, err)
		defer server.Close()
		for range 20 {
			must(t, Handshake(t.Context(), netip.MustParseAddrPort(addr)))
		}
		client, err := net.Dial("tcp", addr)
		must(t, err)
		defer client.Close()
		first, err := server.Accept()
		must(t, err)
		defer first.Close()
		if first.RemoteAddr().String() != client.LocalAddr().String() {
			t.Errorf("%s accepted a probe", addr)
		}
	}
}

func TestWhichErrorsAreVerdicts(t *testing.T) {
	// What is routed to loopback without being local is lost.
	lo, err := netlink.LinkByName("lo")
	must(t, err)
	_, silent, _ := net.ParseCIDR("2001:db8::/64")
	must(t, netlink.RouteReplace(&netlink.Route{LinkIndex: lo.Attrs().Index, Dst: silent}))

	for _, addr := range []string{"127.0.0.1:1", "[2001:db8::1]:1", "192.0.2.1:1"} {
		ctx, cancel := context.WithTimeout(t.Context(), timeout/10)
		if err := Handshake(ctx, netip.MustParseAddrPort(addr)); !Unanswered(err) {
			t.Errorf("%s: %v is no verdict", addr, err)
		}
		cancel()
	}

	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	err = Handshake(t.Context(), netip.MustParseAddrPort("127.0.0.1:1"))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	if err == nil || Unanswered(err) {
		t.Errorf("without descriptors: %v is a verdict", err)
	}
}
