// Package liveness is the one store of endpoint health: which addresses do not
// answer, although the API lists them. Probes write to it, and resolving reads it.
package liveness

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// Ejection says since when an endpoint is out, and on what evidence.
type Ejection struct {
	Since  time.Time
	Reason string
}

// Snapshot has the endpoints that are out at one moment. It never changes.
type Snapshot map[netip.AddrPort]Ejection

// Ejected reports whether an endpoint is out.
func (s Snapshot) Ejected(endpoint netip.AddrPort) bool {
	_, out := s[endpoint]
	return out
}

// Store is safe for concurrent use, and readers never wait.
type Store struct {
	onChange func(netip.AddrPort)
	mu       sync.Mutex // lets one writer in at a time
	current  atomic.Pointer[Snapshot]
}

// NewStore returns a Store in which every endpoint is in. onChange is called after
// one has gone out or come back, and must not write to the Store.
func NewStore(onChange func(netip.AddrPort)) *Store {
	s := &Store{onChange: onChange}
	s.current.Store(&Snapshot{})
	return s
}

// Snapshot returns the present state.
func (s *Store) Snapshot() Snapshot { return *s.current.Load() }

// Eject takes an endpoint out, or gives a newer reason for one that is out.
func (s *Store) Eject(endpoint netip.AddrPort, reason string) {
	s.edit(endpoint, func(next Snapshot) {
		if !next.Ejected(endpoint) {
			next[endpoint] = Ejection{Since: time.Now()}
		}
		next[endpoint] = Ejection{next[endpoint].Since, reason}
	})
}

// Restore brings an endpoint back.
func (s *Store) Restore(endpoint netip.AddrPort) {
	s.edit(endpoint, func(next Snapshot) { delete(next, endpoint) })
}

func (s *Store) edit(endpoint netip.AddrPort, change func(Snapshot)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.Snapshot()
	next := maps.Clone(before)
	change(next)
	s.current.Store(&next)
	if before.Ejected(endpoint) != next.Ejected(endpoint) {
		s.onChange(endpoint)
	}
}
