package trace

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// filterListLimit bounds each list in the tap's filter, which must stay a small program.
const filterListLimit = 24

var protocolNames = map[uint8]string{unix.IPPROTO_TCP: "TCP", unix.IPPROTO_UDP: "UDP"}

type destination struct {
	protocol uint8
	address  netip.AddrPort
}

// scope says which connections are followed.
type scope struct {
	family ipfamily.Family
	// clients has the client's address first. If that is the node's, its others follow.
	clients []netip.Addr
	// fromNode is set if the client runs on the node itself. Its packets reach an interface only after the rules.
	fromNode     bool
	destinations map[destination]report.Frontend
}

// ErrNothingToFollow marks a target and a client that can have no connection that a trace could follow.
var ErrNothingToFollow = errors.New("nothing to follow")

func newScope(client netip.Addr, frontends []report.Frontend) (*scope, error) {
	s := &scope{
		family: ipfamily.Of(client), clients: []netip.Addr{client}, destinations: map[destination]report.Frontend{},
	}
	own, err := host.Addresses(s.family)
	if err != nil {
		return nil, err
	}
	s.fromNode = slices.Contains(own, client)
	if s.fromNode {
		s.clients = append(s.clients, own...)
	}
	for _, f := range frontends {
		addresses := []netip.Addr{f.Address}
		if f.Kind == report.NodePort && !f.Address.IsValid() {
			addresses = own
		}
		for protocol, name := range protocolNames {
			for _, addr := range addresses {
				if addr.BitLen() == client.BitLen() && (f.Protocol == name || f.Protocol == "") &&
					(f.Family == "" || f.Family == string(s.family)) {
					s.destinations[destination{protocol, netip.AddrPortFrom(addr, f.Port)}] = f
				}
			}
		}
	}
	if len(s.destinations) == 0 {
		return nil, fmt.Errorf("%w: the target has no TCP or UDP port in %s, the client's family",
			ErrNothingToFollow, s.family)
	}
	return s, nil
}

func (s *scope) isClient(addr netip.Addr) bool { return slices.Contains(s.clients, addr) }

// follows reports whether a flow goes from the client to the target.
func (s *scope) follows(f tap.Flow) bool {
	_, found := s.destinations[destination{f.Protocol, f.To}]
	// Where a Service's address is local, it is also the source of the node's connections to it.
	return found && (s.isClient(f.From.Addr()) || s.fromNode && f.From.Addr() == f.To.Addr())
}

func (s *scope) frontend(f tap.Flow) report.Frontend {
	return s.destinations[destination{f.Protocol, f.To}]
}

// filter keeps from the tap, in the kernel, all but the packets between the client and the target, and the client's
// ICMP. The node's own connections show with the addresses of the endpoints, so there it goes by their ports.
func (s *scope) filter() []bpf.Instruction {
	var peers []netip.Addr
	var ports []uint16
	for d, f := range s.destinations {
		peers, ports = append(peers, d.address.Addr()), append(ports, d.address.Port())
		for _, e := range f.Endpoints {
			if s.fromNode {
				peers, ports = append(peers, e.Address.Addr()), append(ports, e.Address.Port())
			}
		}
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	slices.Sort(ports)
	peers, ports = slices.Compact(peers), slices.Compact(ports)

	h := headerOf(s.family)
	accept, refuse := bpf.RetConstant{Val: tap.SnapLength}, bpf.RetConstant{}
	var skipHeader bpf.Instruction = bpf.LoadMemShift{}
	if s.family == ipfamily.IPv6 {
		skipHeader = bpf.LoadConstant{Dst: bpf.RegX, Val: tap.IPv6HeaderSize}
	}
	// The last word of an address is enough to keep strangers out. Whoever reads the tap compares it all.
	lastWords := func(addresses []netip.Addr) (words []uint32) {
		for _, addr := range addresses {
			words = append(words, binary.BigEndian.Uint32(addr.AsSlice()[h.addressSize-4:]))
		}
		return words
	}
	source := bpf.LoadAbsolute{Off: h.source + h.addressSize - 4, Size: 4}
	target := bpf.LoadAbsolute{Off: source.Off + h.addressSize, Size: 4}
	return slices.Concat(
		[]bpf.Instruction{bpf.LoadExtension{Num: bpf.ExtProto}, bpf.JumpIf{Val: h.etherType, SkipTrue: 1}, refuse},
		needOneOf(lastWords(s.clients), source, target),
		[]bpf.Instruction{bpf.LoadAbsolute{Off: h.protocol, Size: 1}, bpf.JumpIf{Val: h.icmp, SkipFalse: 1}, accept},
		needOneOf(lastWords(peers), source, target),
		[]bpf.Instruction{skipHeader},
		needOneOf(ports, bpf.LoadIndirect{Off: 0, Size: 2}, bpf.LoadIndirect{Off: 2, Size: 2}),
		[]bpf.Instruction{accept})
}

// needOneOf refuses a packet unless one of the loads gives one of the values. Too long a list refuses none.
func needOneOf[T uint16 | uint32](values []T, loads ...bpf.Instruction) (program []bpf.Instruction) {
	if len(values) > filterListLimit {
		return nil
	}
	size := len(loads) * (1 + len(values))
	for _, load := range loads {
		program = append(program, load)
		for _, value := range values {
			program = append(program, bpf.JumpIf{Val: uint32(value), SkipTrue: uint8(size - len(program))})
		}
	}
	return append(program, bpf.RetConstant{})
}

// header describes a family's IP header. The destination follows the source.
type header struct {
	etherType, icmp uint32
	// protocol and source are offsets.
	protocol, source, addressSize uint32
}

func headerOf(family ipfamily.Family) header {
	if family == ipfamily.IPv6 {
		return header{unix.ETH_P_IPV6, unix.IPPROTO_ICMPV6, 6, 8, 16}
	}
	return header{unix.ETH_P_IP, unix.IPPROTO_ICMP, 9, 12, 4}
}
