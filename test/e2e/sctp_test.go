package e2e

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// Raw packets work where the kernel has no SCTP sockets, and load no module.
func TestSCTP(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort, func(s *corev1.Service) {
			s.Spec.Ports = lab.Service("", "", "", corev1.ProtocolSCTP).Spec.Ports
		})
		w.start()

		for _, family := range lab.Families {
			backend := w.rawSCTPSocket(w.b1.Namespace, family)
			w.sendInit(w.client, clusterIP(web).ips.Port(family, lab.ServicePort))
			w.expectInit(backend, w.client.IPs[family])
			w.sendInit(w.outside, w.a.IPs.Port(family, nodePort(w.a, web).port))
			w.expectInit(backend, w.a.IPs[family])
		}
	})
}

// initSize is the common header and an INIT chunk without options (RFC 9260).
const initSize = 12 + 20

func (w *world) rawSCTPSocket(ns *lab.Namespace, family lab.Family) (fd int) {
	w.Helper()
	domain := map[lab.Family]int{lab.IPv4: unix.AF_INET, lab.IPv6: unix.AF_INET6}[family]
	w.must(ns.Do(func() (err error) {
		fd, err = unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	}))
	w.Cleanup(func() { unix.Close(fd) })
	return fd
}

func (w *world) sendInit(from *lab.Namespace, to netip.AddrPort) {
	w.Helper()
	packet := make([]byte, 12, initSize)
	binary.BigEndian.PutUint16(packet, 40000)
	binary.BigEndian.PutUint16(packet[2:], to.Port())
	packet = append(packet,
		1, 0, 0, 20, // type, flags, length
		0, 0, 0, 1, // initiate tag
		0, 1, 0, 0, // receiver window
		0, 1, 0, 1, // streams out and in
		0, 0, 0, 1) // first sequence number
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	fd := w.rawSCTPSocket(from, lab.FamilyOf(to.Addr()))
	w.must(unix.Sendto(fd, packet, 0, lab.Sockaddr(netip.AddrPortFrom(to.Addr(), 0))))
}

func (w *world) expectInit(fd int, source netip.Addr) {
	w.Helper()
	w.must(lab.Await(fd, unix.POLLIN, 5*time.Second))
	packet := make([]byte, 128)
	n, sender, err := unix.Recvfrom(fd, packet, 0)
	w.must(err)
	port := int32(binary.BigEndian.Uint16(packet[n-initSize+2:])) // IPv4 sockets include the IP header.
	if got := lab.AddrPort(sender).Addr(); got != source || port != lab.TargetPort {
		w.Errorf("an INIT came from %s to port %d, want %s and %d", got, port, source, lab.TargetPort)
	}
}
