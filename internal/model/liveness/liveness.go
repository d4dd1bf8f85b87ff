// Package liveness is the one store of endpoint health: which endpoints do not
// answer, although the API lists them. Failover and the scheduled probes write to
// it, and resolving reads it.
package liveness

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

// Target is what is out: one port of an address, or without Protocol and Port the whole address.
type Target struct {
	Addr     netip.Addr
	Protocol uint8
	Port     uint16
	// Scheduled marks a verdict of the scheduled probes, which counts only for the Services that ask for them.
	Scheduled bool
}

// Port returns the Target for one port.
func Port(protocol uint8, endpoint netip.AddrPort) Target {
	return Target{Addr: endpoint.Addr(), Protocol: protocol, Port: endpoint.Port()}
}

// Scheduled returns the Target of the scheduled probes of a TCP endpoint.
func Scheduled(endpoint netip.AddrPort) Target {
	return Target{Addr: endpoint.Addr(), Protocol: tcp, Port: endpoint.Port(), Scheduled: true}
}

const tcp = 6

// Cause is why an endpoint is out. The stronger evidence comes first.
type Cause uint8

// The causes.
const (
	None        Cause = iota
	FailsProbes       // the scheduled ones
	Dead              // the whole address is silent or unreachable
	Refusing
	Silent // on this port alone, as an overloaded server is too
)

// Report returns the Cause as status names it.
func (c Cause) Report() report.EjectionCause {
	return [...]report.EjectionCause{
		"", report.FailsProbes, report.DeadAddress, report.RefusingPort, report.SilentPort,
	}[c]
}

// Ejection says since when an endpoint is out, and on what evidence. It is zero for one that is in.
type Ejection struct {
	Cause  Cause
	Since  time.Time
	Reason string
	// OnTrial lets TCP back in, whose clients repeat a connect that gets no answer.
	OnTrial bool
}

// Snapshot has what is out at one moment. It never changes.
type Snapshot map[Target]Ejection

// Out reports whether a Target is out.
func (s Snapshot) Out(target Target) bool { return s[target].Cause != None }

// Failed returns failover's verdict on an endpoint, for its address or for its port.
func (s Snapshot) Failed(protocol uint8, endpoint netip.AddrPort) Ejection {
	for _, target := range []Target{{Addr: endpoint.Addr()}, Port(protocol, endpoint)} {
		if e, out := s[target]; out && (!e.OnTrial || protocol != tcp) {
			return e
		}
	}
	return Ejection{}
}

// Store is safe for concurrent use, and readers never wait.
type Store struct {
	onChange func(Target)
	mu       sync.Mutex // lets one writer in at a time
	current  atomic.Pointer[Snapshot]
}

// NewStore returns a Store in which every endpoint is in. onChange is called after
// one has gone out or come back, and must not write to the Store.
func NewStore(onChange func(Target)) *Store {
	s := &Store{onChange: onChange}
	s.current.Store(&Snapshot{})
	return s
}

// Snapshot returns the present state.
func (s *Store) Snapshot() Snapshot { return *s.current.Load() }

// Eject takes a Target out, ends its trial, or gives a newer reason.
func (s *Store) Eject(target Target, cause Cause, reason string) {
	s.edit(target, func(e Ejection) Ejection {
		if e.Cause == None {
			e.Since = time.Now()
		}
		return Ejection{Cause: cause, Since: e.Since, Reason: reason}
	})
}

// Try puts a Target that is out on trial.
func (s *Store) Try(target Target) {
	s.edit(target, func(e Ejection) Ejection {
		e.OnTrial = true
		return e
	})
}

// Restore brings a Target back.
func (s *Store) Restore(target Target) { s.edit(target, func(Ejection) Ejection { return Ejection{} }) }

func (s *Store) edit(target Target, change func(Ejection) Ejection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := maps.Clone(s.Snapshot())
	before, after := next[target], change(next[target])
	next[target] = after
	if after.Cause == None {
		after = Ejection{}
		delete(next, target)
	}
	s.current.Store(&next)
	if before.Cause != after.Cause || before.OnTrial != after.OnTrial {
		s.onChange(target)
	}
}
