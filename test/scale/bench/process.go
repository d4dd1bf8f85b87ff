package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/usage"
)

// freshNode replaces the session's node with one that has never seen a proxy.
func (s *session) freshNode(ctx context.Context) (err error) {
	s.leaveNode()
	s.node, err = newNode()
	if err != nil {
		return err
	}
	if err := s.api.ensureNode(ctx, s.node.IPs[lab.IPv4]); err != nil {
		return err
	}
	s.peak = &usage.Peak{}
	return s.settle(ctx)
}

func (s *session) leaveNode() {
	s.kill()
	if s.node != nil {
		s.node.close()
		s.node = nil
	}
}

// launch starts a proxy on the node, and returns the moment just before.
func (s *session) launch(proxy Proxy) (at time.Time, err error) {
	options := proxy.options(s.api.ProxyKubeconfig)
	if s.adjust != nil {
		s.adjust(&options)
	}
	at = time.Now()
	s.process, err = s.node.StartProxy(options)
	if err != nil {
		return at, err
	}
	s.stopPeak = s.peak.Watch(s.process.PID())
	return at, nil
}

// stop ends the proxy as the kubelet does.
func (s *session) stop() error {
	defer s.kill()
	return s.process.Stop()
}

func (s *session) kill() {
	if s.process != nil {
		s.stopPeak()
		killWithChildren(s.process)
		s.log.WriteString(s.process.Log())
		s.process = nil
	}
}

// stillWaiting returns why a wait for the proxy that began at since must end, or nil.
func (s *session) stillWaiting(ctx context.Context, since time.Time) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case s.process.Exited():
		return fmt.Errorf("the proxy exited:\n%s", s.process.LogTail(logLines))
	case time.Since(since) > s.GiveUp:
		return fmt.Errorf("%w after %v", errGaveUp, s.GiveUp)
	}
	return nil
}

func (s *session) usage() (usage.Sample, error) {
	sample, err := usage.Read(s.process.PID())
	if err != nil {
		return sample, fmt.Errorf("the proxy is gone (%w):\n%s", err, s.process.LogTail(logLines))
	}
	return sample, nil
}

// awaitQuiet waits until the proxy and its children have used next to no CPU for Options.Quiet.
func (s *session) awaitQuiet(ctx context.Context) error {
	const polls, quietShare = 10, 0.05
	var used []time.Duration
	for since := time.Now(); ; time.Sleep(s.Quiet / polls) {
		if err := s.stillWaiting(ctx, since); err != nil {
			return fmt.Errorf("waiting for the proxy to rest: %w", err)
		}
		sample, err := s.usage()
		if err != nil {
			return err
		}
		used = append(used, sample.CPU)
		if n := len(used) - 1; n >= polls && (used[n]-used[n-polls]).Seconds() < quietShare*s.Quiet.Seconds() {
			return nil
		}
	}
}

// cost is what a stretch of time took.
type cost struct {
	wall, cpu, ownCPU, harnessCPU time.Duration
	requests                      int
	bytes                         uint64
}

func (c cost) cores(cpu time.Duration) float64 { return cpu.Seconds() / c.wall.Seconds() }

// meter begins a stretch of time, and returns the function that ends it. If the
// proxy does not run yet, the stretch covers its whole life so far.
func (s *session) meter() func() (cost, error) {
	start := time.Now()
	before, errBefore := s.totals()
	return func() (cost, error) {
		after, err := s.totals()
		return cost{
			wall: time.Since(start), cpu: after.cpu - before.cpu, ownCPU: after.ownCPU - before.ownCPU,
			harnessCPU: after.harnessCPU - before.harnessCPU,
			requests:   after.requests - before.requests, bytes: after.bytes - before.bytes,
		}, errors.Join(errBefore, err)
	}
}

func (s *session) totals() (c cost, err error) {
	if s.process != nil {
		sample, err := s.usage()
		if err != nil {
			return c, err
		}
		c.cpu, c.ownCPU = sample.CPU, sample.OwnCPU
	}
	c.harnessCPU, err = usage.OwnCPU(os.Getpid())
	if err != nil {
		return c, err
	}
	c.requests, err = s.api.requests()
	if err != nil {
		return c, err
	}
	c.bytes, err = s.node.apiBytes()
	return c, err
}
