// Package nodeport holds TCP and UDP ports, so that no other process and no
// outgoing connection takes a port whose traffic a firewall redirects.
//
// A port is reserved early, listens only while its redirection is in place, and
// is released when that goes. Nothing should reach a listening port: what does
// is closed or discarded at once, and reported as a hit.
//
// Holding must not lock out a port's rightful user. A port that a program has
// already is left to it through its restarts, and [Holder.Exempt] and
// [Config.Never] name ports that are not to be held at all.
//
// A Holder costs one goroutine, and one descriptor per port. It leaves a
// quarter of the process's descriptor limit, and at least 256, to other uses.
package nodeport

import (
	"cmp"
	"net/netip"
	"time"
)

// Mode says how ports are held.
type Mode string

const (
	// AcceptClose binds ports, and closes whatever reaches one that listens.
	AcceptClose Mode = "accept-close"
	// Reserve binds ports and never listens: TCP is refused, and there are no hits.
	Reserve Mode = "reserve"
	// Off holds nothing.
	Off Mode = "off"
)

// Protocol is a transport protocol.
type Protocol string

// The protocols that can be held. Opening an SCTP socket would load its kernel module.
const (
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)

// Port is a port on one address, or on all of a family's (0.0.0.0 or ::).
// The address need not be assigned yet. An IPv6 port never covers IPv4.
type Port struct {
	Protocol Protocol
	Addr     netip.AddrPort
}

// String returns text such as "tcp 0.0.0.0:30080".
func (p Port) String() string { return string(p.Protocol) + " " + p.Addr.String() }

func (p Port) compare(q Port) int {
	return cmp.Or(p.Addr.Compare(q.Addr), cmp.Compare(p.Protocol, q.Protocol))
}

// Number is a port on whatever address.
type Number struct {
	Protocol Protocol
	Port     uint16
}

// Number returns p without its address.
func (p Port) Number() Number { return Number{p.Protocol, p.Addr.Port()} }

func (n Number) compare(m Number) int {
	return cmp.Or(cmp.Compare(n.Port, m.Port), cmp.Compare(n.Protocol, m.Protocol))
}

// defaultGrace is far beyond the five minutes that the kubelet waits at most
// before it restarts a container.
const defaultGrace = time.Hour

// Config configures a Holder.
type Config struct {
	// Mode is AcceptClose if empty.
	Mode Mode
	// OnHit, if set, is told of the connections or datagrams that reached a
	// listening port together. It must return quickly, and not call Close.
	OnHit func(port Port, hits int)
	// Never lists ports that are not held, in any protocol.
	Never Ranges
	// Grace is how long a port that a program had must stay free before it is
	// taken. It is an hour if zero.
	Grace time.Duration
}

// Stats is a Holder's state at one moment.
type Stats struct {
	// Held counts the ports that are bound.
	Held int
	// Busy lists, in order, the ports that could not be bound and are being retried.
	Busy []BusyPort
	// Exempt lists, in order, the reserved ports that are not held on purpose.
	Exempt []ExemptPort
	// LeftOut counts the ports that wait for room in the descriptor budget.
	LeftOut int
	// Hits counts the connections and datagrams that reached listening ports.
	Hits uint64
}

// BusyPort is a port that could not be bound.
type BusyPort struct {
	Port Port
	Err  error
}

// ExemptPort is a port that is not held on purpose.
type ExemptPort struct {
	Number Number
	Reason string
}
