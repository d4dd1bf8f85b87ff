package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
)

// measureAffinity adds one huge Service with ClientIP affinity.
func (s *session) measureAffinity(ctx context.Context) error {
	if err := s.startAlone(ctx, nil); err != nil {
		return err
	}
	huge := s.data.NewService(s.scaled(affinityEndpoints))
	huge.Affinity = true
	measured, start := s.meter(), time.Now()
	if err := s.api.create(ctx, huge); err != nil {
		return err
	}
	// A client sticks to one endpoint, so it cannot tell when all are in. A change
	// that follows the last slice can: a watch keeps its order.
	took, err := s.lagOf(ctx, s.replacement(), start)
	if err := s.addTime(results.AffinityServe, took, err); err != nil {
		return err
	}
	if r, err := s.probeOnce(huge); err != nil || !answers(huge, r) {
		return errors.Join(err, fmt.Errorf("the Service with affinity does not answer: %+v", r))
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	c, err := measured()
	if err != nil {
		return err
	}
	s.add(results.AffinityCPU, c.cpu.Seconds())
	return s.worstLag(ctx, results.AffinityLag, nil)
}

// probeOnce is patient: with affinity, a first packet can take the kernel long.
func (s *session) probeOnce(service *dataset.Service) (r probe.Result, err error) {
	err = s.node.client.Do(func() error {
		r, err = s.node.server.Probe(service.IP, s.GiveUp)
		return err
	})
	return r, err
}
