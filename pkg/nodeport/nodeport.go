// Package nodeport holds TCP and UDP ports, so that no other process and no
// outgoing connection takes a port whose traffic a firewall redirects.
//
// A port is reserved early, listens only while its redirection is in place, and
// is released when that goes. Nothing should reach a listening port: what does
// is closed or discarded at once, and reported as a hit.
//
// A Holder costs one goroutine, and one descriptor per port. It leaves a
// quarter of the process's descriptor limit, and at least 256, to other uses.
package nodeport

import (
	"cmp"
	"fmt"
	"net/netip"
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

// ParseMode returns the Mode of that name.
func ParseMode(name string) (Mode, error) {
	switch mode := Mode(name); mode {
	case AcceptClose, Reserve, Off:
		return mode, nil
	}
	return "", fmt.Errorf("unknown mode %q: want %s, %s or %s", name, AcceptClose, Reserve, Off)
}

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

// Config configures a Holder.
type Config struct {
	// Mode is AcceptClose if empty.
	Mode Mode
	// OnHit, if set, is told of the connections or datagrams that reached a
	// listening port together. It must return quickly, and not call Close.
	OnHit func(port Port, hits int)
}

// Stats is a Holder's state at one moment.
type Stats struct {
	// Held counts the ports that are bound.
	Held int
	// Busy lists, in order, the ports that could not be bound and are being retried.
	Busy []BusyPort
	// LeftOut counts the ports that wait for room in the descriptor budget.
	LeftOut int
	// Hits counts the connections and datagrams that reached listening ports.
	Hits uint64
	// RecentHits lists the last few distinct ports that were hit, latest last.
	RecentHits []Port
}

// BusyPort is a port that could not be bound.
type BusyPort struct {
	Port Port
	Err  error
}
