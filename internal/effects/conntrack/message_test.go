package conntrack

import (
	"math"
	"net/netip"
	"testing"

	"github.com/mdlayher/netlink"
	ct "github.com/ti-mo/conntrack"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// FuzzEntry starts from an entry as the kernel sends it, and takes a conntrack
// library's decoding as the truth.
func FuzzEntry(f *testing.F) {
	r := newRig(f, false)
	r.flow(r.dns, r.a)
	var kernel nfnetlink.Conn
	must(f, dump(f.Context(), &kernel, unix.AF_INET, filter{protocol: udp}.encode(), func(e nfnetlink.Attrs) error {
		for size := range len(e) + 1 {
			f.Add([]byte(e[:size]))
		}
		return nil
	}))
	must(f, kernel.Close())
	f.Fuzz(func(t *testing.T, data []byte) {
		got, ok := flowOf(data)
		want, decoded := withLibrary(data)
		if !decoded || ambiguous(data, 0) {
			return
		}
		// The library does not tell a missing attribute from a zero.
		whole := want.protocol != 0 && want.replied && want.dst.IsValid() && want.backend.IsValid() &&
			want.dst.Port() != 0 && want.backend.Port() != 0
		if (ok || whole) && got != want {
			t.Errorf("got %+v, %t, but the library reads %+v", got, ok, want)
		}
	})
}

func withLibrary(data []byte) (flow, bool) {
	var event ct.Event
	message := nfnetlink.Request(unix.NFNL_SUBSYS_CTNETLINK, nl.IPCTNL_MSG_CT_NEW, unix.AF_INET, 0, data)
	if event.Unmarshal(message) != nil {
		return flow{}, false
	}
	orig, reply := event.Flow.TupleOrig, event.Flow.TupleReply
	return flow{
		protocol: orig.Proto.Protocol, replied: event.Flow.Status.SeenReply(),
		dst:     netip.AddrPortFrom(orig.IP.DestinationAddress, orig.Proto.DestinationPort),
		backend: netip.AddrPortFrom(reply.IP.SourceAddress, reply.Proto.SourcePort),
	}, true
}

// ambiguous reports whether an entry has what no kernel sends, and what the two read
// differently: two values for one thing, of which Sluice takes the first and the library
// the last, or an attribute type above 255, of which the library reads the low byte.
func ambiguous(data []byte, depth int) bool {
	decoder, err := netlink.NewAttributeDecoder(data)
	seen := map[uint16]bool{}
	for err == nil && decoder.Next() {
		kind := decoder.Type()
		// The tuples, and their two parts.
		if seen[kind] || kind > math.MaxUint8 ||
			depth < 2 && (kind == 1 || kind == 2) && ambiguous(decoder.Bytes(), depth+1) {
			return true
		}
		seen[kind] = true
	}
	ips := nfnetlink.Attrs(data).Get(nl.CTA_TUPLE_IP)
	both := func(v4, v6 uint16) bool { return ips.Get(v4) != nil && ips.Get(v6) != nil }
	return depth == 1 && (both(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC) || both(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST))
}
