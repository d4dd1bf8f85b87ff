package probe

import (
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/host/nstest"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func iptables(t *testing.T, rule string) {
	t.Helper()
	if out, err := exec.Command("iptables-nft", strings.Fields(rule)...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", rule, err, out)
	}
}

func listen(t *testing.T) *Server {
	t.Helper()
	server, err := Listen(8080)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	return server
}

func TestProbeTellsWhatARuleDid(t *testing.T) {
	server := listen(t)
	iptables(t, "-t nat -A OUTPUT -d 127.0.1.1 -j DNAT --to-destination 127.0.2.2")
	iptables(t, "-A INPUT -d 127.0.1.2 -p tcp -j REJECT --reject-with tcp-reset")
	iptables(t, "-A INPUT -d 127.0.1.3 -j REJECT")
	iptables(t, "-A INPUT -d 127.0.1.4 -j DROP")
	for address, want := range map[string]Result{
		"127.0.1.1": {Outcome: Forwarded, Endpoint: netip.MustParseAddr("127.0.2.2")},
		"127.0.1.2": {Outcome: Refused},
		"127.0.1.3": {Outcome: Refused},
		"127.0.1.4": {Outcome: Failed},
		"127.0.1.5": {Outcome: Unmodified},
	} {
		got, err := server.Probe(netip.MustParseAddr(address), 500*time.Millisecond)
		if err != nil || got.Outcome != want.Outcome || got.Endpoint != want.Endpoint {
			t.Errorf("%s: got %+v, %v; want %+v", address, got, err, want)
		}
	}
}

// With ten ports, every probe meets the conntrack entry of an earlier one.
func TestProbesReusePortsAndStillSeeANewRule(t *testing.T) {
	server := listen(t)
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte("40000 40009"), 0); err != nil {
		t.Fatal(err)
	}
	for _, endpoint := range []string{"127.0.2.3", "127.0.2.4"} {
		iptables(t, "-t nat -I OUTPUT -d 127.0.1.6 -j DNAT --to-destination "+endpoint)
		for i := range 200 {
			got, err := server.Probe(netip.MustParseAddr("127.0.1.6"), 10*time.Second)
			if err != nil || got.Endpoint.String() != endpoint {
				t.Fatalf("probe %d: got %+v, %v; want %s", i, got, err, endpoint)
			}
		}
	}
}

func TestConnNoticesABreak(t *testing.T) {
	conn, err := listen(t).Open(netip.MustParseAddr("127.0.1.7"), 10*time.Second)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if !conn.Works(10 * time.Second) {
		t.Error("an open connection does not work")
	}
	iptables(t, "-A INPUT -s 127.0.1.7 -j DROP")
	if conn.Works(100 * time.Millisecond) {
		t.Error("a connection works although its answers are dropped")
	}
}
