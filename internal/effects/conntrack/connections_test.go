package conntrack

import (
	"net"
	"net/netip"
	"testing"

	ct "github.com/ti-mo/conntrack"
)

func TestAnsweredEntriesThatBypassANodePortGoOnceTheirSocketHas(t *testing.T) {
	bothFamilies(t, func(r *rig) {
		node := loopback
		if r.ipv6 {
			node = netip.IPv6Loopback()
		}
		// A program had the port before the Service did. Its socket takes both families.
		listener, err := net.Listen("tcp", ":0")
		must(r.t, err)
		defer listener.Close()
		port := listener.Addr().(*net.TCPAddr).AddrPort().Port()
		conn, err := net.Dial("tcp", netip.AddrPortFrom(node, port).String())
		must(r.t, err)
		defer conn.Close()
		fromConn := func(f *ct.Flow) {
			client := conn.LocalAddr().(*net.TCPAddr).AddrPort()
			f.TupleOrig.IP.SourceAddress, f.TupleOrig.Proto.SourcePort = node, client.Port()
			f.TupleReply.IP.DestinationAddress, f.TupleReply.Proto.DestinationPort = node, client.Port()
		}

		nodePort := Frontend{tcp, node, port}
		r.stays(
			r.flow(nodePort, untranslated, replied, fromConn),
			r.flow(nodePort, r.b, replied),
			r.flow(Frontend{tcp, node, 22}, untranslated, replied),
			r.flow(Frontend{tcp, r.addr(99), port}, untranslated, replied),
		)
		r.leaves(r.flow(nodePort, untranslated, replied))
		r.SetNodePortAddresses([]netip.Addr{node})
		r.Set(Frontend{Protocol: tcp, Port: port}, list(r.a))
		r.check()

		r.leaves(r.flow(nodePort, untranslated, replied))
		r.Rescan()
		r.check()
	})
}
