//go:build kernels

package kernels

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

const sctpTimeout = 5 * time.Second

// sctp uses real sockets, which many build machines' kernels lack.
func (w world) sctp(service) {
	s := w.put(w.newService("sctp"), w.b1)
	w.awaitServed(w.client, s.clusterIP, sees{w.b1: w.client.IPs})
	for _, family := range lab.Families {
		listener := w.sctpSocket(w.b1.Namespace, family, lab.TargetPort)
		w.must(unix.Listen(listener, 8))
		for _, path := range []struct {
			from   *lab.Namespace
			to     frontend
			source lab.IPs
		}{{w.client, s.clusterIP, w.client.IPs}, {w.outside, s.nodePort, w.a.IPs}} {
			to := path.to.ips.Port(family, path.to.port)
			w.eventually(func() error {
				source, err := exchange(w.sctpSocket(path.from, family, 0), to, listener)
				if err == nil && source != path.source[family] {
					err = fmt.Errorf("the pod saw %s, want %s", source, path.source[family])
				}
				if err != nil {
					return fmt.Errorf("%s to %s/sctp: %w", path.from.Name, to, err)
				}
				return nil
			})
		}
		err := w.a.Do(func() error {
			fd, err := boundSCTPSocket(w.a.IPs.Port(family, s.nodePort.port))
			if err != nil {
				return err
			}
			return unix.Close(fd)
		})
		if err != nil {
			w.Errorf("binding the %s SCTP NodePort gave %v, want it left to other programs", family, err)
		}
	}
}

// sctpSocket binds one address, so that it announces none that NAT would miss.
func (w world) sctpSocket(ns *lab.Namespace, family lab.Family, port int32) (fd int) {
	w.Helper()
	w.must(ns.Do(func() (err error) {
		fd, err = boundSCTPSocket(ns.IPs.Port(family, port))
		return err
	}))
	w.Cleanup(func() { unix.Close(fd) })
	return fd
}

func boundSCTPSocket(address netip.AddrPort) (int, error) {
	domain := unix.AF_INET6
	if address.Addr().Is4() {
		domain = unix.AF_INET
	}
	fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
	if err != nil {
		return 0, err
	}
	if err := unix.Bind(fd, lab.Sockaddr(address)); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}

// exchange connects, passes a message each way, and returns the client's address
// as the listener saw it.
func exchange(client int, to netip.AddrPort, listener int) (netip.Addr, error) {
	if err := unix.Connect(client, lab.Sockaddr(to)); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return netip.Addr{}, err
	}
	if err := lab.Await(listener, unix.POLLIN, sctpTimeout); err != nil {
		return netip.Addr{}, fmt.Errorf("no association: %w", err)
	}
	server, peer, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return netip.Addr{}, err
	}
	defer unix.Close(server)
	return lab.AddrPort(peer).Addr(), errors.Join(pass(server, client), pass(client, server))
}

func pass(from, to int) error {
	const message = "sluice"
	if _, err := unix.Write(from, []byte(message)); err != nil {
		return err
	}
	if err := lab.Await(to, unix.POLLIN, sctpTimeout); err != nil {
		return fmt.Errorf("no message: %w", err)
	}
	buffer := make([]byte, 64)
	n, err := unix.Read(to, buffer)
	if err == nil && string(buffer[:n]) != message {
		return fmt.Errorf("received %q, want %q", buffer[:n], message)
	}
	return err
}
