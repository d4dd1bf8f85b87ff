package e2e

import (
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/sluice/sluice/test/lab"
)

// ping reports whether an echo request gets its reply. It wants some answer: that, or an error.
func (w *world) ping(from *lab.Namespace, to netip.Addr) bool {
	w.Helper()
	network := "ip4:1"
	var request, reply, refusal icmp.Type
	request, reply, refusal = ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply, ipv4.ICMPTypeDestinationUnreachable
	if to.Is6() {
		network = "ip6:58"
		request, reply, refusal = ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, ipv6.ICMPTypeDestinationUnreachable
	}
	var conn net.PacketConn
	w.must(from.Do(func() (err error) {
		conn, err = net.ListenPacket(network, "")
		return err
	}))
	defer conn.Close()
	packet, err := (&icmp.Message{Type: request, Body: &icmp.Echo{ID: 1, Seq: 1}}).Marshal(nil)
	w.must(err)
	_, err = conn.WriteTo(packet, &net.IPAddr{IP: to.AsSlice()})
	w.must(err)
	w.must(conn.SetDeadline(time.Now().Add(patience)))
	for buffer := make([]byte, 1500); ; {
		n, _, err := conn.ReadFrom(buffer)
		w.must(err)
		answer, err := icmp.ParseMessage(request.Protocol(), buffer[:n])
		w.must(err)
		if answer.Type == reply || answer.Type == refusal {
			return answer.Type == reply
		}
	}
}
