package bench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strconv"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
	"github.com/sluice/sluice/test/scale/usage"
)

const (
	// conntrackHeadroom is left for probes. The kernel also evicts from a nearly full table.
	conntrackHeadroom = 30_000
	// serviceFlowShare is the part of the flows, one in this many, that go to the UDP gauges.
	serviceFlowShare = 5
	firstSourcePort  = 1024
)

// measureConntrack repeats the changes and the churn, on Services that have
// UDP flows, while the node's conntrack table is full.
func (s *session) measureConntrack(ctx context.Context) (err error) {
	limit, err := s.node.conntrack("max")
	if err != nil {
		return err
	}
	if need := s.ConntrackEntries + conntrackHeadroom; limit < need {
		s.logf("conntrack: not measured, as it needs nf_conntrack_max of %d and this machine has %d", need, limit)
		return nil
	}
	defer func() { err = errors.Join(err, s.node.flushConntrack()) }()
	if err := s.fillConntrack(); err != nil {
		return err
	}
	s.stopPeak()
	s.peak = &usage.Peak{}
	s.stopPeak = s.peak.Watch(s.process.PID())
	err = s.addAndRemove(ctx, s.data.UDPGauges,
		restMetrics{add: results.ConntrackAdd, remove: results.ConntrackRemove})
	if err != nil {
		return err
	}
	s.publish()
	c, err := s.runChurn(ctx,
		churn{duration: s.Churn, update: s.randomUpdate, gauges: s.data.UDPGauges, lag: results.ConntrackLag})
	if err != nil {
		return err
	}
	s.add(results.ConntrackCPU, c.cores(c.cpu))
	s.add(results.ConntrackPeak, float64(s.peak.Bytes()))
	if !s.isSluice() {
		return nil
	}
	return s.measureTop(ctx)
}

// measureTop times changes while one run of "sluice top" follows another.
func (s *session) measureTop(ctx context.Context) error {
	// The flows time out soon, so each figure gets new ones.
	err := errors.Join(s.awaitQuiet(ctx), s.fillConntrack(), s.worstLag(ctx, results.ConntrackRest, nil),
		s.fillConntrack())
	if err != nil {
		return err
	}
	return s.worstLag(ctx, results.ConntrackTop, func(context.Context) error {
		_, err = s.node.Run(s.proxy.Binary, "top", "--interval=1s")
		return err
	})
}

// fillConntrack sends real datagrams: some through Services, the rest straight to pods.
func (s *session) fillConntrack() error {
	if err := s.node.flushConntrack(); err != nil {
		return err
	}
	var targets []netip.AddrPort
	for _, gauge := range s.data.UDPGauges {
		targets = append(targets, netip.AddrPortFrom(gauge.IP, dataset.Port))
		for range serviceFlowShare - 1 {
			targets = append(targets, netip.AddrPortFrom(s.data.NewEndpoint(), dataset.Port))
		}
	}
	err := s.node.client.Do(func() error {
		for left, port := s.ConntrackEntries, firstSourcePort; left > 0; left, port = left-len(targets), port+1 {
			if err := probe.SendUDP(port, targets[:min(left, len(targets))]); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	entries, err := s.node.conntrack("count")
	if err != nil {
		return err
	}
	if entries < s.ConntrackEntries*99/100 {
		return fmt.Errorf("%d flows made only %d conntrack entries", s.ConntrackEntries, entries)
	}
	s.logf("conntrack holds %d entries", entries)
	return nil
}

func (n *node) conntrack(setting string) (int, error) {
	text, err := n.ReadProc("sys/net/netfilter/nf_conntrack_" + setting)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(text)
}
