package nodeport_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/nodeport"
)

func serve(t *testing.T, network, address string) (server io.Closer) {
	t.Helper()
	var err error
	if strings.HasPrefix(network, "udp") {
		server, err = net.ListenPacket(network, address)
	} else {
		server, err = net.Listen(network, address)
	}
	must(t, err)
	t.Cleanup(func() { server.Close() })
	return server
}

// awaitYielded waits until the Holder has seen a program's port free, or in use.
func awaitYielded(t *testing.T, h *nodeport.Holder, free bool) {
	t.Helper()
	eventually(t, fmt.Sprint("the port is left to its program, and free=", free), func() bool {
		return slices.Equal(h.Yielded(), []bool{free})
	})
}

func TestAProgramKeepsItsPortThroughRestarts(t *testing.T) {
	for _, c := range []struct {
		network, address string
		port             nodeport.Port
	}{
		{"tcp4", ":30010", tcp("0.0.0.0:30010")},
		{"tcp4", "127.0.0.1:30011", tcp("0.0.0.0:30011")},
		{"tcp", ":30012", tcp("0.0.0.0:30012")},
		{"tcp6", ":30013", tcp("[2001:db8::1]:30013")},
		{"udp4", ":30014", udp("0.0.0.0:30014")},
	} {
		t.Run(c.network+c.address, func(t *testing.T) {
			h, _ := newHolder(t, nodeport.Config{})
			for range 2 {
				var server io.Closer
				h.BetweenLooks(func() { server = serve(t, c.network, c.address) })
				h.Listen(c.port)
				awaitYielded(t, h, false)
				must(t, server.Close())
				awaitYielded(t, h, true)
			}
			stats := h.Stats()
			if stats.Held != 0 || len(stats.Busy) != 1 || !errors.Is(stats.Busy[0].Err, unix.EADDRINUSE) {
				t.Errorf("got %+v, want one busy port", stats)
			}
		})
	}
}

func TestAProgramThatIsRestartingKeepsItsPort(t *testing.T) {
	server := serve(t, "tcp4", ":30020").(net.Listener)
	client, err := net.Dial("tcp", "127.0.0.1:30020")
	must(t, err)
	defer client.Close()
	accepted, err := server.Accept()
	must(t, errors.Join(err, accepted.Close(), server.Close())) // All that is left of it is a closing connection.

	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("0.0.0.0:30020"))
	awaitYielded(t, h, false)
}

func TestAProgramThatIsNotListeningYetKeepsItsPort(t *testing.T) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer os.NewFile(uintptr(fd), "bound").Close()
	must(t, unix.Bind(fd, &unix.SockaddrInet4{Port: 30021}))
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(tcp("0.0.0.0:30021"))
	awaitYielded(t, h, false)
}

func TestAPortIsTakenAfterTheGracePeriod(t *testing.T) {
	server := serve(t, "tcp4", ":30000")
	h, log := newHolder(t, nodeport.Config{Grace: time.Millisecond})
	h.Listen(tcp("0.0.0.0:30000"))
	eventually(t, "the failure is logged", func() bool {
		return strings.Contains(log.String(), "leaving it to the program")
	})
	must(t, server.Close())
	eventually(t, "the port is held", func() bool { return h.Stats().Held == 1 })
	wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
	// The attempt that found the port free, and did not take it yet, logged nothing.
	stats := h.Stats()
	if strings.Count(log.String(), "Cannot hold") != 1 || stats.Busy != nil {
		t.Errorf("got %+v, and log:\n%s", stats, log)
	}
}

func TestTheSourcePortOfAConnectionIsTakenOnceItIsFree(t *testing.T) {
	for protocol, source := range map[nodeport.Protocol]net.Addr{
		nodeport.TCP: &net.TCPAddr{Port: 30030}, nodeport.UDP: &net.UDPAddr{Port: 30030},
	} {
		network := string(protocol) + "4"
		serve(t, network, ":30031")
		conn, err := (&net.Dialer{LocalAddr: source}).Dial(network, "127.0.0.1:30031")
		must(t, err)
		h, log := newHolder(t, nodeport.Config{})
		for _, port := range []nodeport.Port{tcp("[::]:30030"), tcp("0.0.0.0:30030")} { // Its own socket is no program.
			port.Protocol = protocol
			h.Listen(port)
		}
		eventually(t, "the failure is logged", func() bool {
			return strings.Contains(log.String(), "will keep trying")
		})
		if stream, ok := conn.(*net.TCPConn); ok {
			must(t, stream.SetLinger(0))
		}
		must(t, conn.Close())
		eventually(t, "the port is held", func() bool { return h.Stats().Held == 2 })
	}
}

func TestSparedPortsAreNotHeld(t *testing.T) {
	h, _ := newHolder(t, nodeport.Config{Never: nodeport.Ranges{{First: 30001, Last: 30002}}})
	ours := tcp("0.0.0.0:30000")
	ours6 := tcp("[::1]:30000")
	otherProtocol := udp("0.0.0.0:30000")
	listed := udp("0.0.0.0:30002")
	h.Listen(ours)
	h.Exempt(ours.Number(), "a pod's")
	h.Exempt(tcp("0.0.0.0:8080").Number(), "not reserved")
	h.Exempt(listed.Number(), "twice")
	h.Unexempt(listed.Number())
	for _, port := range []nodeport.Port{ours, ours6, otherProtocol, listed} {
		h.Listen(port)
	}
	want := []nodeport.ExemptPort{
		{Number: ours.Number(), Reason: "a pod's"}, {Number: listed.Number(), Reason: "listed as never to hold"},
	}
	stats := h.Stats()
	if stats.Held != 1 || !taken(t, otherProtocol) || taken(t, ours) || taken(t, listed) ||
		!slices.Equal(stats.Exempt, want) {
		t.Fatalf("got %+v, want only %v held", stats, otherProtocol)
	}

	h.Release(ours6)
	h.Unexempt(ours.Number())
	wantVisit(t, "127.0.0.1:30000", unix.ECONNRESET)
	wantVisit(t, "[::1]:30000", unix.ECONNREFUSED)
}

func TestAProgramKeepsAPortThatWasSparedMeanwhile(t *testing.T) {
	server, port := serve(t, "tcp4", ":30040"), tcp("0.0.0.0:30040")
	h, _ := newHolder(t, nodeport.Config{})
	h.Listen(port)
	awaitYielded(t, h, false)
	h.Exempt(port.Number(), "a pod's")
	h.Exempt(port.Number(), "another pod's")
	must(t, server.Close())
	h.Unexempt(port.Number())
	if stats := h.Stats(); stats.Held != 0 {
		t.Fatalf("the port was taken from a program that is restarting: %+v", stats)
	}
	awaitYielded(t, h, true)

	h.Exempt(port.Number(), "a pod's")
	h.Release(port)
	h.Listen(port)
	h.Unexempt(port.Number())
	if stats := h.Stats(); stats.Held != 1 {
		t.Errorf("a port that was released and reserved anew is not held: %+v", stats)
	}
}

func TestParseRanges(t *testing.T) {
	got, err := nodeport.ParseRanges(" 80, 31000 - 31099,")
	if err != nil || fmt.Sprint(got) != "[{80 80} {31000 31099}]" {
		t.Errorf("got %v, %v", got, err)
	}
	for _, bad := range []string{"0", "65536", "2-1", "-1", "1-", "http", "1-2-3", "80/tcp"} {
		if _, err := nodeport.ParseRanges("80," + bad); err == nil || !strings.Contains(err.Error(), `"`+bad+`"`) {
			t.Errorf("%s gave %v", bad, err)
		}
	}
}
