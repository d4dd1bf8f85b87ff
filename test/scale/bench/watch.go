package bench

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/probe"
)

const (
	// answerTimeout ends before a lost SYN would be sent again.
	answerTimeout = 900 * time.Millisecond
	// dropTimeout is for a ClusterIP without rules, whose packets mode nftables drops. A handshake
	// over veths ends within the call to connect, so a longer wait would only make the figure coarse.
	dropTimeout = 500 * time.Microsecond
	// sweepTimeout is longer, since one late answer would pass for the end of a start.
	sweepTimeout = 10 * time.Millisecond
	// thinning keeps the gap between probes at this fraction of the time waited
	// or more. A slow proxy thus loses little CPU to them, and the error stays relative.
	thinning = 50
	// missesToConfirm probes all miss one of three live endpoints once in ten million times.
	missesToConfirm = 40
)

// A stopwatch times one wait.
type stopwatch struct {
	start time.Time
	// fastest is the best of the earlier samples of this kind. Probes start out
	// as thin as they are by then.
	fastest time.Duration
}

// A watch probes until a change shows, and returns the stopwatch's time for that.
type watch func(ctx context.Context, sw stopwatch) (time.Duration, error)

// poll probes an address from the client pod until done returns true.
func (s *session) poll(
	ctx context.Context, sw stopwatch, address netip.Addr, timeout time.Duration, done func(probe.Result) bool,
) error {
	return s.node.client.Do(func() error {
		for {
			r, err := s.node.server.Probe(address, timeout)
			if err != nil || done(r) {
				return err
			}
			if err := s.stillWaiting(ctx, sw.start); err != nil {
				return err
			}
			pauseUntil(r.At.Add(max(time.Second/time.Duration(s.ProbeRate),
				max(time.Since(sw.start), sw.fastest)/thinning)))
		}
	})
}

// pauseUntil sleeps in the kernel, as Go's timers are late by up to a millisecond.
func pauseUntil(t time.Time) {
	for time.Now().Before(t) {
		left := unix.NsecToTimespec(time.Until(t).Nanoseconds())
		_ = unix.Nanosleep(&left, nil) // After a signal, the loop sleeps the rest.
	}
}

// forwarded tallies a probe of a Service that has endpoints throughout.
func (s *session) forwarded(r probe.Result) bool {
	s.probes.Add(1)
	if r.Outcome != probe.Forwarded {
		s.failedProbes.Add(1)
	}
	return r.Outcome == probe.Forwarded
}

// firstHit waits for the first connection to a new endpoint.
func (s *session) firstHit(service *dataset.Service, endpoint netip.Addr) watch {
	return func(ctx context.Context, sw stopwatch) (took time.Duration, err error) {
		err = s.poll(ctx, sw, service.IP, answerTimeout, func(r probe.Result) bool {
			took = r.At.Sub(sw.start)
			return s.forwarded(r) && r.Endpoint == endpoint
		})
		return took, err
	}
}

// lastHit waits for the last connection to a removed endpoint, and returns the time
// of the probe after it. The time for which the prober loses its core thus counts against the proxy.
func (s *session) lastHit(service *dataset.Service, endpoint netip.Addr) watch {
	return func(ctx context.Context, sw stopwatch) (took time.Duration, err error) {
		misses := 0
		err = s.poll(ctx, sw, service.IP, answerTimeout, func(r probe.Result) bool {
			if misses == 0 {
				took = r.At.Sub(sw.start)
			}
			if r.Endpoint == endpoint {
				misses = 0
			}
			if s.forwarded(r) && r.Endpoint != endpoint {
				misses++
			}
			return misses == missesToConfirm
		})
		return took, err
	}
}

// answers reports whether a probe got what the Service's rules should give it.
func answers(service *dataset.Service, r probe.Result) bool {
	if endpoints := service.Endpoints(); len(endpoints) > 0 {
		return slices.Contains(endpoints, r.Endpoint)
	}
	return r.Outcome == probe.Refused
}

// firstAnswer waits for a Service that had no rules.
func (s *session) firstAnswer(service *dataset.Service, timeout time.Duration) watch {
	return func(ctx context.Context, sw stopwatch) (took time.Duration, err error) {
		err = s.poll(ctx, sw, service.IP, timeout, func(r probe.Result) bool {
			took = r.At.Sub(sw.start)
			return answers(service, r)
		})
		return took, err
	}
}

// sweep goes through all Services in random order and waits at each that does
// not answer yet. It returns when the last of those did; the rest confirm it.
func (s *session) sweep(ctx context.Context, sw stopwatch) (took time.Duration, err error) {
	services := s.data.All()
	rand.New(rand.NewPCG(2, 2)).Shuffle(len(services), func(i, j int) {
		services[i], services[j] = services[j], services[i]
	})
	err = s.node.client.Do(func() error {
		for i, service := range services {
			r, err := s.node.server.Probe(service.IP, sweepTimeout)
			if err == nil && (i == 0 || !answers(service, r)) {
				took, err = s.firstAnswer(service, dropTimeout)(ctx, sw)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	return took, err
}

// traffic probes the addresses that pick returns, at a steady rate, until stop is called.
func (s *session) traffic(rate int, pick func() netip.Addr) (stop func() ([]probe.Result, error)) {
	var seen []probe.Result
	halt := background(func(ctx context.Context) error {
		return s.node.client.Do(func() error {
			for len(seen) < 2 || ctx.Err() == nil {
				r, err := s.node.server.Probe(pick(), answerTimeout)
				if err != nil {
					return err
				}
				seen = append(seen, r)
				pauseUntil(r.At.Add(time.Second / time.Duration(rate)))
			}
			return nil
		})
	})
	return func() ([]probe.Result, error) {
		err := halt()
		return seen, err
	}
}

// background runs f until stop is called, which ends its context and waits for it.
func background(f func(context.Context) error) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- f(ctx) }()
	return func() error {
		cancel()
		return <-done
	}
}
