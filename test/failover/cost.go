package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/test/lab"
)

const (
	costPort         = 9000
	rounds, perRound = 301, 100
)

// A meter has both ends of some traffic. One thread works them in turn, and the kernel carries a
// packet all the way within the call that sends it. So that thread's CPU time is the whole cost.
type meter struct {
	*site
	to               netip.AddrPort
	listener         int
	stream, datagram [2]int // the client's end, and the server's
	descriptors      []int
}

// cost compares the kernel's time for healthy traffic with that under kube-proxy, in the same mode.
func (b *bench) cost(ctx context.Context) error {
	printHeader("Kernel time, and its ratio to kube-proxy's", "A connection", "A TCP packet", "A UDP packet", "Probes")
	for _, p := range sluices() {
		upstream, off := p, p
		upstream.binary = b.upstream
		off.flags = append([]string{"--failover=false"}, p.flags...)
		if err := b.compare(ctx, upstream, p, off); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return nil
}

func (b *bench) compare(ctx context.Context, upstream, on, off proxy) error {
	var meters []*meter
	for _, p := range []proxy{upstream, on, off} {
		s, err := b.newSite(ctx, p)
		m := &meter{site: s}
		defer m.close()
		if err != nil {
			return err
		}
		if err := m.open(ctx); err != nil {
			return fmt.Errorf("set up %s: %w", p.binary, err)
		}
		meters = append(meters, m)
	}
	rows := [][]string{nil, {on.name}, {"The same without failover"}}
	for _, work := range []struct {
		name    string
		step    func(*meter) error
		packets float64
	}{
		{"a connection", (*meter).connect, 1},
		{"a TCP exchange", func(m *meter) error { return exchange(m.stream) }, 2},
		{"a UDP exchange", func(m *meter) error { return exchange(m.datagram) }, 2},
	} {
		times, ratios := make([][]float64, len(meters)), make([][]float64, len(meters))
		for round := range rounds { // Short turns, so that the machine's moods hit all alike.
			for turn := range meters {
				i := (round + turn) % len(meters)
				seconds, err := meters[i].time(work.step)
				if err != nil {
					return fmt.Errorf("%s through %s %s: %w", work.name, meters[i].binary, meters[i].flags, err)
				}
				times[i] = append(times[i], seconds/perRound/work.packets)
			}
			for i := range meters {
				ratios[i] = append(ratios[i], times[i][round]/times[0][round])
			}
		}
		for i := 1; i < len(meters); i++ {
			rows[i] = append(rows[i], fmt.Sprintf("%.2f µs (%.3f)", median(times[i])*1e6, median(ratios[i])))
		}
	}
	for i := 1; i < len(meters); i++ {
		metrics, err := meters[i].process.Metrics()
		if err != nil {
			return err
		}
		printRow(append(rows[i], fmt.Sprint(metrics.Sum("sluice_failover_probes_total")))...)
	}
	return nil
}

func (m *meter) time(step func(*meter) error) (seconds float64, err error) {
	err = m.client.Do(func() (err error) {
		seconds = cputime.Of(func() {
			for i := 0; i < perRound && err == nil; i++ {
				err = step(m)
			}
		}).Seconds()
		return err
	})
	return seconds, err
}

// open gives the Service two endpoints, both of which are one pod on the other node.
func (m *meter) open(ctx context.Context) error {
	pod, second := m.pods[1], netip.MustParseAddr("10.245.0.1")
	members := endpoints(pod, pod)
	members[1].Addresses = []string{second.String()}
	request, err := m.expose(ctx, "web", lab.ServicePort, costPort, members...)
	if err := errors.Join(err, pod.Attract(netip.PrefixFrom(second, second.BitLen()))); err != nil {
		return err
	}
	m.to = request.To
	if err := m.startProxy(ctx); err != nil {
		return err
	}
	everywhere := lab.Sockaddr(netip.AddrPortFrom(netip.IPv4Unspecified(), costPort))
	if err := pod.Do(func() error {
		m.listener, m.datagram[1] = m.socket(unix.SOCK_STREAM), m.socket(unix.SOCK_DGRAM)
		return errors.Join(unix.Bind(m.listener, everywhere), unix.Listen(m.listener, 1),
			unix.Bind(m.datagram[1], everywhere))
	}); err != nil {
		return err
	}
	return m.client.Do(func() (err error) {
		m.stream[0] = m.socket(unix.SOCK_STREAM)
		if err := unix.Connect(m.stream[0], lab.Sockaddr(m.to)); err != nil {
			return err
		}
		if m.stream[1], _, err = unix.Accept(m.listener); err != nil {
			return err
		}
		m.descriptors = append(m.descriptors, m.stream[1])
		return m.openDatagrams()
	})
}

// openDatagrams tries sockets until one is sent to the address from which the server answers.
func (m *meter) openDatagrams() error {
	for range 64 {
		m.datagram[0] = m.socket(unix.SOCK_DGRAM)
		buffer := make([]byte, 1)
		if err := unix.Connect(m.datagram[0], lab.Sockaddr(m.to)); err != nil {
			return err
		}
		_, writeErr := unix.Write(m.datagram[0], buffer)
		_, from, err := unix.Recvfrom(m.datagram[1], buffer, 0)
		if err := errors.Join(writeErr, err); err != nil {
			return err
		}
		if err := unix.Sendto(m.datagram[1], buffer, 0, from); err != nil {
			return err
		}
		if _, _, err := unix.Recvfrom(m.datagram[0], buffer, unix.MSG_DONTWAIT); err == nil {
			return unix.Connect(m.datagram[1], from)
		}
	}
	return errors.New("no datagram was answered")
}

// socket returns -1 if it fails, and so does the next call on that. No call on it waits for long.
func (m *meter) socket(kind int) int {
	fd, _ := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	m.descriptors = append(m.descriptors, fd)
	return bounded(fd)
}

func bounded(fd int) int {
	limit := &unix.Timeval{Sec: 5}
	if unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, limit) != nil ||
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, limit) != nil {
		return -1
	}
	return fd
}

func (m *meter) close() {
	for _, fd := range m.descriptors {
		_ = unix.Close(fd) // Nothing is buffered.
	}
	m.site.close()
}

// connect is a handshake and a reset: the least that a connection can cost.
func (m *meter) connect() error {
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	_ = unix.Connect(client, lab.Sockaddr(m.to)) // If it fails, so does the accept.
	server, err := retried(func() (int, error) { fd, _, err := unix.Accept(m.listener); return fd, err })
	return errors.Join(err, unix.SetsockoptLinger(client, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.Close(client), unix.Close(server))
}

// exchange sends a byte each way.
func exchange(ends [2]int) error {
	var buffer [1]byte
	for from, to := range []int{ends[1], ends[0]} {
		if _, err := unix.Write(ends[from], buffer[:]); err != nil {
			return err
		}
		if _, err := retried(func() (int, error) { return unix.Read(to, buffer[:]) }); err != nil {
			return err
		}
	}
	return nil
}

// retried repeats a call that a signal has cut short.
func retried(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
