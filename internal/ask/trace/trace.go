// Package trace follows one client's connections to one target through this node, and says how far each got.
//
// A tap shows what arrives and what goes back. Conntrack shows what passed all rules, and where it was sent.
// The tracing of nf_tables, or else the rules' counters, show which rule stopped the rest. None of these
// changes a verdict, and the kernel ends each with the process, however that ends.
package trace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// pollPeriod is how often the evidence is looked at, to end early.
const pollPeriod = 100 * time.Millisecond

// errMissed says that a reader was too slow. It can go on.
var errMissed = conntrack.ErrEventsLost

// Options says what to follow.
type Options struct {
	Client netip.Addr
	// Frontends are the target's, as explain gives them. One that is no Service's needs an address and a port.
	Frontends []report.Frontend
	// New connections are followed until Duration is over, or there are Count of them.
	Duration time.Duration
	Count    int
	// Grace is how long the last of them then get to show their fate.
	Grace time.Duration
}

// Session is one run of sluice trace.
type Session struct {
	options Options
	started time.Time
	tap     *tap.Tap
	sockets []io.Closer
	readers sync.WaitGroup
	// counting has the backends whose rules are known only by their counters.
	counting []iptrestore.Backend
	before   []counted
	notes    []string

	mu       sync.Mutex
	evidence *evidence
	missed   bool
	failed   error
}

// Start begins to follow connections.
func Start(ctx context.Context, options Options) (*Session, error) {
	scope, err := newScope(options.Client, options.Frontends)
	if err != nil {
		return nil, err
	}
	s := &Session{options: options, evidence: newEvidence(scope)}
	if err := s.start(ctx, scope); err != nil {
		s.Close()
		return nil, err
	}
	s.started = time.Now()
	return s, nil
}

func (s *Session) start(ctx context.Context, scope *scope) error {
	events, err := conntrack.Subscribe()
	if err != nil {
		return err
	}
	s.sockets = append(s.sockets, events)
	s.counting = []iptrestore.Backend{iptrestore.Legacy}
	tracer, err := startTracer(scope)
	if err == nil {
		s.sockets = append(s.sockets, tracer)
	} else {
		s.counting = append(s.counting, iptrestore.NFT)
		s.notes = append(s.notes, fmt.Sprintf("tracing nftables takes Linux 5.12 (%v). Only rules of iptables can be "+
			"named, and the node's own connections show only if no rule drops them", err))
	}
	s.tap, err = tap.Open(scope.filter())
	if err != nil {
		return err
	}
	s.sockets = append(s.sockets, s.tap)

	read(s, events.Read, func(event conntrack.Event) {
		if event.Ended {
			s.evidence.ended(event.Entry, time.Now())
		} else {
			s.evidence.tracked(event.Entry, time.Now())
		}
	})
	read(s, s.tap.Read, func(p tap.Packet) { s.evidence.packet(p, time.Now()) })
	if tracer != nil {
		read(s, tracer.read, s.evidence.step)
	}
	s.before = s.counters(ctx)
	// Only now, since a connection that began while the sockets were opened has only part of its evidence.
	s.locked(func() { s.evidence.room = s.options.Count })
	return nil
}

// read hands all that a socket gives to the evidence, until the socket fails or is closed.
func read[T any](s *Session, next func() (T, error), take func(T)) {
	s.readers.Go(func() {
		for {
			switch item, err := next(); {
			case err == nil:
				s.locked(func() { take(item) })
			case errors.Is(err, errMissed):
				s.locked(func() { s.missed = true })
			default:
				s.locked(func() { s.failed = err })
				return
			}
		}
	})
}

func (s *Session) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *Session) counters(ctx context.Context) []counted {
	rules, err := readCounters(ctx, s.evidence.family, s.counting)
	if err != nil {
		s.notes, s.counting = append(s.notes, fmt.Sprint("cannot read the counters of iptables: ", err)), nil
	}
	return rules
}

// Close stops following.
func (s *Session) Close() {
	for _, socket := range s.sockets {
		_ = socket.Close() // Nothing is buffered.
	}
	s.sockets = nil
	s.readers.Wait()
}

// await returns once the evidence meets a condition, after a time, or when ctx ends.
func (s *Session) await(ctx context.Context, limit time.Duration, condition func() bool) {
	_ = wait.PollUntilContextTimeout(ctx, pollPeriod, limit, false, func(context.Context) (met bool, _ error) {
		s.locked(func() { met = condition() })
		return met, nil
	})
}

// Finish waits until there are enough connections, the time is over or enough
// ends. It gives the last connections a moment, and then closes the session.
func (s *Session) Finish(ctx, enough context.Context) (result.Trace, error) {
	e := s.evidence
	s.await(enough, s.options.Duration, func() bool { return e.room == 0 })
	s.locked(func() { e.room = 0 })
	trace := result.Trace{Time: time.Now(), From: s.options.Client, Seconds: time.Since(s.started).Seconds()}
	s.await(ctx, s.options.Grace, func() bool {
		now := time.Now()
		for _, c := range e.connections {
			if !e.judge(c, true, now).final {
				return false
			}
		}
		return true
	})
	err := conntrack.List(ctx, func(entry conntrack.Entry) { s.locked(func() { e.listed(entry) }) })
	s.locked(func() { err, s.missed = errors.Join(err, s.failed), s.missed || s.tap.Overflowed() })
	ended := time.Now()
	s.Close()
	if err != nil {
		return result.Trace{}, err
	}

	if s.missed {
		s.notes = append(s.notes, "packets came faster than they could be read, so a verdict may be wrong")
	}
	if !conntrack.MakesEvents() {
		s.missed = true
		s.notes = append(s.notes,
			"net.netfilter.nf_conntrack_events is 0, so an endpoint's refusal looks like the node's")
	}
	trace.Outcomes, trace.Verdict = s.outcomes(ctx, ended), result.NeverArrived
	if len(trace.Outcomes) > 0 {
		trace.Verdict = trace.Outcomes[0].Verdict
	}
	trace.Notes = s.notes
	return trace, nil
}
