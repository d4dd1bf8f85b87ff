package probe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Provoke makes the client of an open TCP connection send a packet now. It sends it a
// SYN in the server's name, which RFC 5961 has it answer with an acknowledgement. With
// ACK set, conntrack takes that SYN for no connection's, and leaves its ports alone.
func Provoke(ctx context.Context, server, client netip.AddrPort) error {
	network, level, option := "ip4:tcp", unix.SOL_IP, unix.IP_TRANSPARENT
	if server.Addr().Is6() {
		network, level, option = "ip6:tcp", unix.SOL_IPV6, unix.IPV6_TRANSPARENT
	}
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		controlErr := conn.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) })
		return errors.Join(controlErr, err)
	}}
	conn, err := config.ListenPacket(ctx, network, server.Addr().String())
	if err != nil {
		return fmt.Errorf("open a raw socket, which needs the capability NET_RAW: %w", err)
	}
	defer conn.Close()
	_, err = conn.WriteTo(synACK(server, client), &net.IPAddr{IP: client.Addr().AsSlice()})
	return err
}

func synACK(from, to netip.AddrPort) []byte {
	const size, flags = 20, 0x12
	segment := make([]byte, size)
	binary.BigEndian.PutUint16(segment, from.Port())
	binary.BigEndian.PutUint16(segment[2:], to.Port())
	segment[12], segment[13] = size/4<<4, flags

	sum := uint32(unix.IPPROTO_TCP + size)
	for word := range slices.Chunk(slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice(), segment), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	binary.BigEndian.PutUint16(segment[16:], ^uint16(sum+sum>>16))
	return segment
}
