package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

// measureStarts leaves the proxy running and at rest.
func (s *session) measureStarts(ctx context.Context) error {
	if !s.wants(measureStart) {
		return s.coldStart(ctx, s.proxy, startMetrics{})
	}
	for range s.Starts {
		err := s.coldStart(ctx, s.proxy,
			startMetrics{results.Start, results.StartSwept, results.StartMemory, results.KernelMemory})
		if err != nil {
			return err
		}
	}
	return nil
}

// startMetrics names the figures of a cold start. Empty ones are not wanted.
type startMetrics struct{ live, swept, memory, kernel results.Metric }

func (s *session) coldStart(ctx context.Context, proxy Proxy, m startMetrics) error {
	if err := s.freshNode(ctx); err != nil {
		return err
	}
	s.logf("cold start of %s", proxy.Name)
	kernelBefore, err := usage.KernelMemory()
	if err != nil {
		return err
	}
	measured := s.meter()
	launched, err := s.launch(proxy)
	if err != nil {
		return err
	}
	took, err := s.sweep(ctx, stopwatch{start: launched})
	if err := s.addTime(m.live, took, err); err != nil {
		return err
	}
	s.add(m.swept, time.Since(launched).Seconds())
	if err := s.addMemoryAtRest(ctx, m.memory); err != nil {
		return err
	}
	kernel, err := usage.KernelMemory()
	if err != nil {
		return err
	}
	s.add(m.kernel, float64(max(0, kernel-kernelBefore)))
	s.startCost, err = measured()
	return err
}

func (s *session) measureRestarts(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	for range s.Starts {
		if err := s.replaceProcess(ctx, results.Restart); err != nil {
			return err
		}
	}
	return nil
}

// replaceProcess stops what runs on the node, changes an endpoint, and times
// the session's proxy from its launch until that shows. It leaves it at rest.
func (s *session) replaceProcess(ctx context.Context, metric results.Metric) error {
	if err := s.stop(); err != nil {
		return err
	}
	missed := s.replacement()
	if err := missed.write(ctx); err != nil {
		return err
	}
	launched, err := s.launch(s.proxy)
	if err != nil {
		return err
	}
	took, err := missed.watch(ctx, stopwatch{start: launched})
	if err := s.addTime(metric, took, err); err != nil {
		return err
	}
	return s.awaitQuiet(ctx)
}

// measureTakeover replaces upstream, in the same mode and on the same backend, under traffic.
func (s *session) measureTakeover(ctx context.Context) error {
	const trafficRate = 500
	if err := s.startUpstream(ctx); err != nil {
		return err
	}
	addresses := s.servedAddresses()
	held, err := s.holdConnections(addresses)
	for _, conn := range held {
		defer conn.Close()
	}
	if err != nil {
		return err
	}
	failedBefore := s.failedProbes.Load()
	stopTraffic := s.traffic(trafficRate, func() netip.Addr { return addresses[rand.IntN(len(addresses))] })
	err = s.replaceProcess(ctx, results.Takeover)
	seen, errTraffic := stopTraffic()
	if err := errors.Join(err, errTraffic); err != nil {
		return err
	}
	for _, r := range seen {
		s.forwarded(r)
	}
	failed := s.failedProbes.Load() - failedBefore
	for _, conn := range held {
		if !conn.Works(answerTimeout) {
			failed++
		}
	}
	s.logf("takeover under %d new and %d open connections", len(seen), len(held))
	s.add(results.TakeoverFailed, float64(failed))
	return nil
}

// measureCompare times the whole command beside upstream. A difference is an error.
func (s *session) measureCompare(ctx context.Context) error {
	if err := s.startUpstream(ctx); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	for range s.Starts {
		start := time.Now()
		if _, err := s.node.Run(s.proxy.Binary, "compare"); err != nil {
			return err
		}
		s.add(results.Compare, time.Since(start).Seconds())
	}
	return nil
}

// startUpstream starts it on a fresh node, in the mode of the session's proxy.
func (s *session) startUpstream(ctx context.Context) error {
	err := s.coldStart(ctx, Proxy{Name: "upstream", Binary: s.Upstream, Mode: s.proxy.Mode}, startMetrics{})
	if err != nil {
		return fmt.Errorf("start upstream: %w", err)
	}
	return nil
}

func (s *session) holdConnections(addresses []netip.Addr) (held []*probe.Conn, err error) {
	const connections = 100
	err = s.node.client.Do(func() error {
		for _, address := range addresses[:min(connections, len(addresses))] {
			conn, err := s.node.server.Open(address, answerTimeout)
			if err != nil {
				return err
			}
			held = append(held, conn)
		}
		return nil
	})
	return held, err
}

// servedAddresses lists the ClusterIPs that have endpoints.
func (s *session) servedAddresses() []netip.Addr {
	var addresses []netip.Addr
	for _, service := range s.data.All() {
		if len(service.Slices[0].Endpoints) > 0 {
			addresses = append(addresses, service.IP)
		}
	}
	return addresses
}
