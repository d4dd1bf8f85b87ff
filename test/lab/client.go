package lab

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

// The protocols that clients and servers speak.
const (
	TCP = corev1.ProtocolTCP
	UDP = corev1.ProtocolUDP
)

// Outcome is what became of a request.
type Outcome string

// The outcomes.
const (
	Served  Outcome = "served"  // a backend answered
	Refused Outcome = "refused" // a reset or an ICMP error answered the first packet
	Lost    Outcome = "lost"    // no answer, or only to a retransmitted SYN
	Closed  Outcome = "closed"  // connected, then closed or reset without an answer
	Failed  Outcome = "failed"  // the client itself could not ask
)

const (
	// The kernel completes a handshake by itself, however busy the machine is,
	// and repeats a SYN after one second.
	handshakeTimeout = 900 * time.Millisecond
	// An answer needs a backend to be scheduled.
	answerTimeout = 3 * time.Second

	// Source ports are taken in turn from above the NodePort range. A random one
	// could meet the conntrack entry of an earlier request, and follow that.
	firstSourcePort, sourcePorts = 33000, 32000
)

// ErrSlowRefusal is the error of a Lost connect that was refused, but that its
// first SYN did not end.
var ErrSlowRefusal = errors.New("refused, but only after a wait for a second SYN")

// Request says what to connect to.
type Request struct {
	// Protocol is TCP if empty.
	Protocol corev1.Protocol
	To       netip.AddrPort
	// From is the source address; the routes choose if it is zero.
	From netip.Addr
	// FromPort is the source port; the next in turn is taken if it is zero.
	FromPort uint16
	// Timeout replaces the default waits for the handshake and the answer.
	Timeout time.Duration
	// Patient lets a repeated SYN succeed, as an application does.
	Patient bool
}

func (r Request) String() string {
	return fmt.Sprintf("%s/%s", r.To, strings.ToLower(string(cmp.Or(r.Protocol, TCP))))
}

// Result is a request's outcome, with the backend's view of a served one.
type Result struct {
	Outcome Outcome
	// Backend is the name of the namespace that answered.
	Backend string
	// Source is the client's address as the backend saw it.
	Source netip.Addr
	// Endpoint is the address that the request arrived at.
	Endpoint netip.AddrPort
	// Client is the address that the request was sent from.
	Client netip.AddrPort
	// Handshake is how long a TCP connect took.
	Handshake time.Duration
	// Slowed says that it took more than one SYN.
	Slowed bool
	Err    error
}

func (r Result) String() string {
	if r.Outcome == Served {
		return fmt.Sprintf("served by %s at %s, which saw %s", r.Backend, r.Endpoint, r.Source)
	}
	return fmt.Sprintf("%s (%v)", r.Outcome, r.Err)
}

// Flow is one TCP connection, or one UDP socket with a fixed source port. It
// makes its own system calls: the net package hides a failed connect's socket,
// and on a busy machine its deadlines can fire with the answer already there.
type Flow struct {
	fd      int
	request Request
	base    Result
	// connecting is when a handshake began that has not ended yet.
	connecting time.Time
}

// Ask makes one request from a new source port. It never retries.
func (ns *Namespace) Ask(request Request) Result {
	flow, result := ns.Open(request)
	flow.Close()
	return result
}

// Open makes one request and keeps its socket for more. Close the flow whatever
// the result.
func (ns *Namespace) Open(request Request) (*Flow, Result) {
	f := &Flow{fd: -1, request: request}
	if err := ns.Do(f.socket); err != nil {
		return f, f.result(Failed, err)
	}
	if err := ns.bind(f); err != nil {
		return f, f.result(Failed, err)
	}
	switch err := f.connect(); {
	case errors.Is(err, unix.EINPROGRESS):
		return f, f.await(request.Timeout)
	case err != nil:
		return f, f.unconnected(err)
	}
	return f, f.Ask()
}

// KeepWaiting gives more time to a request that was Lost to os.ErrDeadlineExceeded.
// It asks nothing again, and a repeated SYN still counts as a loss. So if the
// request is Served now, it was only late.
func (f *Flow) KeepWaiting(limit time.Duration) Result { return f.await(limit) }

// Ask makes one more request on the flow.
func (f *Flow) Ask() Result {
	f.connecting = time.Time{} // A repeated SYN was the loss of an earlier request.
	if err := f.Send(); err != nil {
		// A local DROP and a local REJECT both fail the send; only one answers.
		if !errors.Is(err, unix.EPERM) {
			return f.broken(err)
		}
	}
	f.connecting = time.Time{} // The send has shown that the handshake is over, however long it took.
	return f.await(f.request.Timeout)
}

// Send is Ask without the wait.
func (f *Flow) Send() error {
	_, err := unix.SendmsgN(f.fd, []byte{'?'}, nil, nil, unix.MSG_NOSIGNAL)
	return err
}

// NoDelay has a TCP flow send each request at once, even while an earlier one is unacknowledged.
func (f *Flow) NoDelay() error { return unix.SetsockoptInt(f.fd, unix.SOL_TCP, unix.TCP_NODELAY, 1) }

// Close resets a TCP connection, so that neither side keeps any state.
func (f *Flow) Close() {
	if f.fd >= 0 {
		_ = unix.Close(f.fd) // Nothing is buffered.
		f.fd = -1
	}
}

func (f *Flow) result(outcome Outcome, err error) Result {
	result := f.base
	result.Outcome, result.Err = outcome, err
	return result
}

func (f *Flow) socket() (err error) {
	domain, kind := unix.AF_INET6, unix.SOCK_STREAM
	if f.request.To.Addr().Is4() {
		domain = unix.AF_INET
	}
	if f.request.Protocol == UDP {
		kind = unix.SOCK_DGRAM
	}
	f.fd, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(
		unix.SetsockoptLinger(f.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.SetsockoptInt(f.fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1),
	)
}

func (ns *Namespace) bind(f *Flow) (err error) {
	from := cmp.Or(f.request.From, everything(f.request.To.Addr()).Addr())
	if f.request.FromPort != 0 {
		return unix.Bind(f.fd, Sockaddr(netip.AddrPortFrom(from, f.request.FromPort)))
	}
	for range sourcePorts {
		port := firstSourcePort + ns.lastPort.Add(1)%sourcePorts
		err = unix.Bind(f.fd, Sockaddr(netip.AddrPortFrom(from, uint16(port))))
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return err
}

func (f *Flow) connect() error {
	start := time.Now()
	err := unix.Connect(f.fd, Sockaddr(f.request.To))
	if name, err := unix.Getsockname(f.fd); err == nil {
		f.base.Client = AddrPort(name)
	}
	if errors.Is(err, unix.EINPROGRESS) {
		f.connecting = start
	}
	return err
}

// await waits for the handshake, if one is under way, and then for an answer.
// A limit of zero stands for the default of each.
func (f *Flow) await(limit time.Duration) Result {
	if !f.connecting.IsZero() {
		err := f.handshake(cmp.Or(limit, handshakeTimeout))
		f.base.Handshake = time.Since(f.connecting)
		if err != nil {
			return f.unconnected(err)
		}
		f.connecting = time.Time{}
	}
	return f.receive(cmp.Or(limit, answerTimeout))
}

func (f *Flow) unconnected(err error) Result {
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return f.result(Refused, err)
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		return f.result(Closed, err)
	}
	return f.result(Lost, err)
}

func (f *Flow) handshake(limit time.Duration) error {
	if err := Await(f.fd, unix.POLLOUT, limit); err != nil {
		// An ICMP error that arrives during the connect call itself is only noted:
		// an application would still have to wait for the second SYN.
		errno, _ := unix.GetsockoptInt(f.fd, unix.SOL_SOCKET, unix.SO_ERROR)
		if unix.Errno(errno) == unix.ECONNREFUSED {
			return ErrSlowRefusal
		}
		return err
	}
	info, err := unix.GetsockoptTCPInfo(f.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return err
	}
	errno, err := unix.GetsockoptInt(f.fd, unix.SOL_SOCKET, unix.SO_ERROR)
	f.base.Slowed = info.Total_retrans > 0
	switch lost := f.base.Slowed && !f.request.Patient; {
	case lost && unix.Errno(errno) == unix.ECONNREFUSED:
		return ErrSlowRefusal
	case lost:
		return errors.New("the SYN was retransmitted")
	case errno != 0:
		return unix.Errno(errno)
	}
	return err
}

func (f *Flow) receive(limit time.Duration) Result {
	if err := Await(f.fd, unix.POLLIN, limit); err != nil {
		return f.result(Lost, err)
	}
	line := make([]byte, 256)
	n, err := unix.Read(f.fd, line)
	if err != nil {
		return f.broken(err)
	}
	if n == 0 {
		return f.broken(io.EOF)
	}
	result := f.result(Served, nil)
	var source, endpoint string
	_, err = fmt.Sscanln(string(line[:n]), &result.Backend, &source, &endpoint)
	err = errors.Join(err, result.Source.UnmarshalText([]byte(source)), result.Endpoint.UnmarshalText([]byte(endpoint)))
	if err != nil {
		return f.result(Failed, fmt.Errorf("answer %q: %w", line[:n], err))
	}
	return result
}

func (f *Flow) broken(err error) Result {
	if errors.Is(err, unix.ECONNREFUSED) {
		return f.result(Refused, err)
	}
	return f.result(Closed, err)
}
