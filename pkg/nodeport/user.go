package nodeport

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/sockets"
)

const (
	// recheckUserAfter paces the looks at a port that a connection has, in case a
	// program gets it next. Reading the socket table is slow on a busy node.
	recheckUserAfter = 30 * time.Second
	// forkedCopyLife bounds how long a forked child keeps its copy of a closed socket.
	forkedCopyLife = time.Second
)

// user says who has a port that could not be bound.
type user int

const (
	unknown user = iota
	// connection is an outgoing one, which got the port by chance and will not miss it.
	connection
	// program is a server, which needs the port again after a restart.
	program
)

// usage is what the socket table shows of one port number.
type usage struct {
	serving   bool // a socket waits for clients
	connected bool
	closing   bool // a connection that no process has any more
}

// needsUserCheck reports whether the socket table could tell more about the port.
func (f *failure) needsUserCheck(now time.Time) bool {
	return f.dueAt(now) && errors.Is(f.err, unix.EADDRINUSE) &&
		(f.user == unknown || f.user == connection && now.Sub(f.checkedAt) >= recheckUserAfter)
}

// identifyUsers finds out who has the busy ports that are due. It reads the socket
// table without the lock.
func (h *Holder) identifyUsers(now time.Time) {
	h.mu.Lock()
	asked, own := map[Port]*failure{}, map[uint64]bool{}
	for port, f := range h.busy {
		if f.needsUserCheck(now) {
			asked[port] = f
			for _, sibling := range h.reserved[port.Number()] {
				if s, ok := h.held[sibling]; ok {
					own[s.inode()] = true
				}
			}
		}
	}
	h.mu.Unlock()
	if len(asked) == 0 {
		return
	}
	table, err := readUsage(own)
	if err != nil {
		h.log.V(2).Info("Cannot tell who has a busy port, so it counts as a program's", "err", err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for port, f := range asked {
		if h.busy[port] == f && now.Sub(h.released[port.Number()]) > forkedCopyLife {
			f.user, f.checkedAt = f.classifyUser(port, table[port.Number()]), now
		}
	}
}

func (f *failure) classifyUser(port Port, u usage) user {
	switch {
	case u.serving:
		return program
	case f.user == connection || u.connected:
		return connection
	case u.closing && reusable(port):
		return program // Servers set SO_REUSEADDR, so this one is between two runs.
	case u.closing:
		return connection
	case f.delay > silentUntil && inUse(port):
		return program // The table lacks a TCP socket that is bound, and not yet listening.
	}
	return unknown
}

// noteRelease remembers that the Holder itself had a port a moment ago, so that a
// child's copy of its socket is not taken for a program.
func (h *Holder) noteRelease(port Port) {
	now := time.Now()
	if now.Sub(h.lastRelease) > forkedCopyLife {
		h.released = map[Number]time.Time{}
	}
	h.released[port.Number()], h.lastRelease = now, now
}

// readUsage reads the socket table, without the sockets whose inodes are in own.
// After an error it returns what it could read.
func readUsage(own map[uint64]bool) (map[Number]usage, error) {
	all, err := sockets.List()
	table := map[Number]usage{}
	for s := range all {
		number := Number{UDP, s.Local.Port()}
		if s.TCP {
			number.Protocol = TCP
		}
		u := table[number]
		switch {
		case s.Inode == 0:
			u.closing = true
		case own[s.Inode]:
		case s.Remote.Port() == 0:
			u.serving = true
		default:
			u.connected = true
		}
		table[number] = u
	}
	return table, err
}
