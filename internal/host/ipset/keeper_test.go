package ipset

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/pkg/ipfamily"
)

func TestMain(m *testing.M) { nstest.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestManySetsStartSmallAndGrowWithTheirMembers(t *testing.T) {
	const sets, clients = 300, 600
	k, wanted := NewKeeper(ipfamily.IPv6, "T-"), map[string]Spec{}
	for i := range sets {
		wanted[fmt.Sprint("T-", i)] = Spec{Room: 1 << 16, Timeout: time.Hour}
	}
	must(t, k.Update(wanted, false))
	var c conn
	defer c.close()
	headers, err := c.list("T-")
	must(t, err)
	total, small := 0, ""
	for name, h := range headers {
		total += h.buckets
		if h.buckets == smallBuckets {
			small = name
		}
	}
	if len(headers) != sets || total > roomyBuckets+sets*smallBuckets {
		t.Fatalf("got %d sets with %d buckets", len(headers), total)
	}

	members := map[netip.Addr]int{}
	for i, addr := 0, netip.MustParseAddr("2001:db8::1"); i < clients; i, addr = i+1, addr.Next() {
		members[addr] = 3600 - i%2*1800 // Half have been idle for half an hour.
	}
	must(t, c.add(small, members, 0))
	must(t, k.Update(map[string]Spec{small: {Room: 1 << 16, Timeout: 20 * time.Minute}}, false))
	must(t, k.tend(t.Context()))
	headers, err = c.list("T-")
	must(t, err)
	if h := headers[small]; h.buckets < clients || h.seconds != 1200 || h.members != clients/2 || len(headers) != sets {
		t.Errorf("with more members and a shorter time-out: got %+v, in %d sets", h, len(headers))
	}
}
