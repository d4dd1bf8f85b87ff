// Package httpserver makes the daemon's HTTP servers. Most of them face the
// network, so no client may take the descriptors that writes to the kernel need.
package httpserver

import (
	"container/list"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// descriptorsPerConnection gives a pool 1/32 of the descriptor limit. The
	// daemon's four pools then take half of the quarter that held NodePorts leave.
	descriptorsPerConnection = 32
	minConnections           = 8
	// maxConnections bounds the memory where descriptors are plentiful.
	maxConnections = 1024
)

// Pool caps the open connections of the servers that it makes. A new client
// always gets in: the connection that has been idle longest makes room or, if
// none is idle, the one that has been busy or silent longest.
type Pool struct {
	size int

	mu sync.Mutex
	// idle and busy hold net.Conns, the one that entered first at the front.
	idle, busy list.List
	places     map[net.Conn]*list.Element
}

// NewPool returns a pool that is sized by the process's descriptor limit.
func NewPool() *Pool {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // A failure gives the smallest pool.
	return newPool(limit.Cur)
}

func newPool(descriptors uint64) *Pool {
	size := min(max(descriptors/descriptorsPerConnection, minConnections), maxConnections)
	return &Pool{size: int(size), places: map[net.Conn]*list.Element{}}
}

// NewServer returns a server in the pool, with time-outs and a header limit.
func (p *Pool) NewServer(handler http.Handler) *http.Server {
	return &http.Server{
		Handler:           handler,
		ConnState:         p.track,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      time.Minute, // net/http/pprof extends it for a long profile.
		IdleTimeout:       90 * time.Second,
		MaxHeaderBytes:    32 << 10,
	}
}

// track runs for a new connection before the server accepts another, so the
// pool is never more than one over its size for each listener.
func (p *Pool) track(conn net.Conn, state http.ConnState) {
	if surplus := p.move(conn, state); surplus != nil {
		_ = surplus.Close() // Its client may have closed it first.
	}
}

// move files conn under its new state, and returns the connection to drop, if any.
func (p *Pool) move(conn net.Conn, state http.ConnState) (surplus net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if known := p.forget(conn); !known && state != http.StateNew {
		return nil // It has been dropped.
	}
	if len(p.places) >= p.size {
		oldest := p.idle.Front()
		if oldest == nil {
			oldest = p.busy.Front()
		}
		surplus = oldest.Value.(net.Conn)
		p.forget(surplus)
	}
	switch state {
	case http.StateNew, http.StateActive:
		p.places[conn] = p.busy.PushBack(conn)
	case http.StateIdle:
		p.places[conn] = p.idle.PushBack(conn)
	}
	return surplus
}

func (p *Pool) forget(conn net.Conn) (known bool) {
	place, known := p.places[conn]
	if known {
		// A list ignores an element of another.
		p.idle.Remove(place)
		p.busy.Remove(place)
		delete(p.places, conn)
	}
	return known
}
