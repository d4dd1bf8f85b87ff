// Package divert takes the node's own connections to a TCP port on which another program listens.
//
// It uses the kernel's hook for the choice of a socket (sk_lookup, since Linux 5.9), and not a
// rule: the hook belongs to a descriptor, so it ends with this process, however that ends.
package divert

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// Listener gets the connections to a port that come from the very address that they go to.
type Listener struct {
	net.Listener
	port uint16
	hook *link.NetNsLink
}

// Listen needs the capabilities BPF and NET_ADMIN.
func Listen(port uint16) (*Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // The hook takes only plain TCP sockets.
	// Only a socket on the wildcard address can be given connections of both families.
	listener, err := config.Listen(context.Background(), "tcp", ":0")
	if err != nil {
		return nil, err
	}
	hook, err := attach(listener.(*net.TCPListener), port)
	if err != nil {
		listener.Close()
		return nil, fmt.Errorf("divert port %d: %w", port, err)
	}
	return &Listener{listener, port, hook}, nil
}

// Accept turns away what has come to the socket's own port.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || conn.LocalAddr().(*net.TCPAddr).Port == int(l.port) {
			return conn, err
		}
		conn.Close()
	}
}

// Close gives the port back.
func (l *Listener) Close() error { return errors.Join(l.hook.Close(), l.Listener.Close()) }

// DialPast connects to the program that has an address, from a source that is not diverted.
func DialPast(ctx context.Context, address netip.AddrPort) (net.Conn, error) {
	if address.Addr().IsUnspecified() {
		address = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port())
	}
	source := net.IPv4(127, 0, 0, 2)
	if address.Addr().Is6() {
		source = net.IPv6loopback
	}
	if source.Equal(address.Addr().AsSlice()) {
		return nil, fmt.Errorf("there is no way to %s that is not diverted", address)
	}
	return (&net.Dialer{LocalAddr: &net.TCPAddr{IP: source}}).DialContext(ctx, "tcp", address.String())
}

func attach(listener *net.TCPListener, port uint16) (*link.NetNsLink, error) {
	sockets, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.SockMap, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	if err != nil {
		return nil, err
	}
	defer sockets.Close() // The program keeps the map, and the hook the program.
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	failure := raw.Control(func(fd uintptr) { err = sockets.Put(uint32(0), uint64(fd)) })
	if failure != nil || err != nil {
		return nil, errors.Join(failure, err)
	}
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "sluice_divert", Type: ebpf.SkLookup, AttachType: ebpf.AttachSkLookup,
		Instructions: instructions(sockets, port),
	})
	if err != nil {
		return nil, err
	}
	defer program.Close()
	namespace, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	return link.AttachNetNs(int(namespace.Fd()), program)
}

// Offsets in the kernel's struct bpf_sk_lookup. Each address is a word for IPv4 and four for
// IPv6, of which those of the other family read as 0.
const (
	protocolAt, remoteAt, localAt, localPortAt = 12, 16, 40, 60
	addressBytes                               = 20
)

// instructions choose the map's socket. Every other lookup goes on as if they were not there.
func instructions(sockets *ebpf.Map, port uint16) asm.Instructions {
	const lookup, socket, pass = asm.R6, asm.R7, "pass"
	code := asm.Instructions{
		asm.Mov.Reg(lookup, asm.R1),
		asm.LoadMem(asm.R2, lookup, protocolAt, asm.Word), asm.JNE.Imm(asm.R2, unix.IPPROTO_TCP, pass),
		asm.LoadMem(asm.R2, lookup, localPortAt, asm.Word), asm.JNE.Imm(asm.R2, int32(port), pass),
	}
	for at := int16(0); at < addressBytes; at += 4 {
		code = append(code, asm.LoadMem(asm.R2, lookup, remoteAt+at, asm.Word),
			asm.LoadMem(asm.R3, lookup, localAt+at, asm.Word), asm.JNE.Reg(asm.R2, asm.R3, pass))
	}
	return append(code,
		asm.StoreImm(asm.RFP, -4, 0, asm.Word), // the key
		asm.LoadMapPtr(asm.R1, sockets.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(), asm.JEq.Imm(asm.R0, 0, pass), asm.Mov.Reg(socket, asm.R0),
		asm.Mov.Reg(asm.R1, lookup), asm.Mov.Reg(asm.R2, socket), asm.Mov.Imm(asm.R3, 0), asm.FnSkAssign.Call(),
		asm.Mov.Reg(asm.R1, socket), asm.FnSkRelease.Call(),
		asm.Mov.Imm(asm.R0, 1).WithSymbol(pass), asm.Return(), // SK_PASS
	)
}
