package top

import (
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/pkg/report"
)

var (
	front   = netip.MustParseAddrPort("10.96.0.1:80")
	backend = netip.MustParseAddrPort("10.244.0.2:8080")
)

func newTally() *tally {
	list := []report.Owner{
		{Service: "a/web", Address: front.Addr(), Port: 80, Protocol: "TCP"},
		{Service: "a/web", Address: front.Addr(), Port: 80, Protocol: "UDP"},
	}
	return &tally{owners: newOwners(list, nil), counts: counts{}, byEndpoint: true, arrivals: map[connection]arrival{}}
}

func entry(protocol uint8, clientPort uint16) conntrack.Entry {
	return conntrack.Entry{
		Protocol: protocol, Client: netip.AddrPortFrom(netip.MustParseAddr("10.244.0.9"), clientPort),
		Destination: front, Backend: backend,
	}
}

// The two sockets are read in any order. In a script, n and e are the start and
// the end in conntrack, a digit is an attempt's refusal on the wire, and a space
// is a minute.
func TestARefusalCountsOnce(t *testing.T) {
	for _, c := range []struct {
		protocol          uint8
		script            string
		service, endpoint uint64
	}{
		{unix.IPPROTO_TCP, "ne1", 1, 1}, {unix.IPPROTO_TCP, "1ne", 1, 1}, {unix.IPPROTO_TCP, "n1e1", 1, 1},
		{unix.IPPROTO_TCP, "ne", 1, 1},
		{unix.IPPROTO_TCP, "1122", 2, 0}, {unix.IPPROTO_TCP, "12nene", 2, 2}, {unix.IPPROTO_TCP, "n e", 0, 0},
		{unix.IPPROTO_UDP, "n00", 1, 1}, {unix.IPPROTO_UDP, "00n", 1, 1}, {unix.IPPROTO_UDP, "ne", 0, 0},
	} {
		tally, e, now := newTally(), entry(c.protocol, 40000), time.Now()
		for _, step := range c.script {
			switch step {
			case 'n', 'e':
				tally.event(conntrack.Event{Entry: e, Ended: step == 'e'}, now)
			case ' ':
				now = now.Add(time.Minute)
			default:
				tally.refusal(connectionOf(e), uint32(step-'0'), now)
			}
		}
		service, endpoint := tally.counts.at(subject{service: "a/web"}).
			Refused, tally.counts.at(subject{"a/web", backend}).Refused
		if service != c.service || endpoint != c.endpoint {
			t.Errorf("%+v: the Service has %d refusals and the endpoint %d", c, service, endpoint)
		}
	}
}

func TestAConnectUnderWayIsNotUnanswered(t *testing.T) {
	tally, e, now := newTally(), entry(unix.IPPROTO_TCP, 40000), time.Now()
	tally.event(conntrack.Event{Entry: e}, now)
	for age, want := range map[time.Duration]uint64{answerTime / 2: 0, answerTime: 1} {
		flows := counts{}
		tally.flow(flows, e, now.Add(age))
		if got := flows.at(subject{service: "a/web"}).Unanswered; got != want {
			t.Errorf("after %v, %d are unanswered, want %d", age, got, want)
		}
	}
}

func TestAFloodTakesBoundedMemory(t *testing.T) {
	tally, now := newTally(), time.Now()
	for i := range 4 * generationSize {
		e := entry(unix.IPPROTO_TCP, uint16(i))
		e.Client = netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i >> 16)}), uint16(i))
		tally.event(conntrack.Event{Entry: e}, now)
	}
	kept, counted := len(tally.young)+len(tally.old), tally.counts.at(subject{service: "a/web"}).New
	if kept > 2*generationSize || counted != 4*generationSize {
		t.Errorf("%d connections are kept, and %d counted", kept, counted)
	}
}

// In a script, a digit is an attempt's SYN, n its entry's start, t its entry in the table,
// r its refusal, and a space five seconds and a reading of the table.
func TestADropCountsOnce(t *testing.T) {
	for script, want := range map[string]uint64{
		"1": 0, "1 ": 1, "11 1 1 ": 1, "1 2 ": 2, "1n ": 0, "n1 ": 0, "1r1 ": 0, "1t 1t ": 0,
	} {
		tally, e, now := newTally(), entry(unix.IPPROTO_TCP, 40000), time.Now()
		for _, step := range script {
			switch step {
			case 'n':
				tally.event(conntrack.Event{Entry: e}, now)
			case 't':
				tally.flow(counts{}, e, now)
			case 'r':
				tally.refusal(connectionOf(e), 1, now)
			case ' ':
				now = now.Add(5 * time.Second)
				tally.countDrops(now)
			default:
				tally.connect(connectionOf(e), uint32(step-'0'), now)
			}
		}
		if got := tally.counts.at(subject{service: "a/web"}).Dropped; got != want {
			t.Errorf("%q: %d were dropped, want %d", script, got, want)
		}
	}
}
