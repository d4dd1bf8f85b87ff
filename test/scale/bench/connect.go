package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
)

const connectsPerRound = 250

// A keptNode has the rules of a proxy that has ended.
type keptNode struct {
	key       results.Key
	node      *node
	addresses []netip.Addr
}

// keepNode puts the node aside until all proxies and profiles have had their turn.
func (s *session) keepNode(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	s.kill()
	s.kept = append(s.kept, keptNode{s.key(results.Connect), s.node, s.servedAddresses()})
	s.node = nil
	return nil
}

// measureConnects visits the kept nodes in turn, round after round, with
// nothing else running. A slow spell of the machine thus hits all of them alike.
func (b *Bench) measureConnects(ctx context.Context) error {
	if len(b.kept) == 0 {
		return nil
	}
	b.Logf("timing connects on %d nodes in turn", len(b.kept))
	if err := b.settle(ctx); err != nil {
		return err
	}
	medians := make([][]float64, len(b.kept))
	for done := 0; done < b.Connects; done += connectsPerRound {
		for i, k := range b.kept {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			median, err := k.round()
			if err != nil {
				return fmt.Errorf("profile %s: %s: connect: %w", k.key.Profile, k.key.Proxy, err)
			}
			medians[i] = append(medians[i], median)
		}
	}
	for i, k := range b.kept {
		b.Record(results.Measured(k.key, medians[i]...))
	}
	return nil
}

func (k keptNode) round() (median float64, err error) {
	err = k.node.client.Do(func() error {
		var times []float64
		for range connectsPerRound {
			address := k.addresses[rand.IntN(len(k.addresses))]
			r, err := k.node.server.Probe(address, answerTimeout)
			if err != nil {
				return err
			}
			if r.Outcome != probe.Forwarded {
				return fmt.Errorf("%s reached no endpoint", address)
			}
			times = append(times, r.Took.Seconds())
		}
		median = results.Median(times)
		return nil
	})
	return median, err
}
