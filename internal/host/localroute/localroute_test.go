package localroute

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestMain(m *testing.M) { nstest.Main(m) }

// reachable reports whether the node has a route to an address.
func reachable(addr netip.Addr) bool {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 9)))
	return err == nil && conn.Close() == nil
}

func route(t *testing.T, kind Kind, addr netip.Addr, lease time.Duration) *Table {
	t.Helper()
	table, err := Open(ipfamily.Of(addr), kind)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(table.Close)
	if kind == Leased {
		_, err = table.Renew(lease)
	}
	if err == nil {
		err = table.Set(addr, netip.Addr{})
	}
	if err != nil {
		t.Fatal(err)
	}
	return table
}

// That is all that removes them after a rollback to kube-proxy.
func TestLeasedRoutesGoByThemselves(t *testing.T) {
	for _, text := range []string{"10.96.0.1", "fd00:10:96::1"} {
		t.Run(text, func(t *testing.T) {
			t.Parallel()
			leased := netip.MustParseAddr(text)
			lasting := leased.Next()
			route(t, Lasting, lasting, 0)
			table := route(t, Leased, leased, time.Hour)
			routes, err := table.List()
			if _, listed := routes[leased]; !listed || len(routes) != 1 || !reachable(leased) {
				t.Fatalf("got the routes %v (%v), want only one that leads to %s", routes, err, leased)
			}

			setAgain, err := table.Renew(time.Second)
			if err == nil && setAgain {
				err = table.Set(leased, netip.Addr{})
			}
			if err != nil {
				t.Fatal(err)
			}
			for deadline := time.Now().Add(90 * time.Second); reachable(leased); time.Sleep(50 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("%s is still local", leased)
				}
			}
			if !reachable(lasting) {
				t.Errorf("%s has gone too", lasting)
			}
		})
	}
}
