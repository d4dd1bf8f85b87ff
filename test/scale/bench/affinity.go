package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/test/lab"
	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/probe"
	"github.com/sluice/sluice/test/scale/results"
)

const affinityClients = 100

// measureAffinity adds a small and a huge Service with ClientIP affinity.
func (s *session) measureAffinity(ctx context.Context) error {
	if err := s.startAlone(ctx, nil); err != nil {
		return err
	}
	small, huge := s.data.NewService(5), s.data.NewService(s.scaled(affinityEndpoints))
	small.Affinity, huge.Affinity = true, true
	if err := s.createAndAwait(ctx, small); err != nil {
		return err
	}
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
	// The Service itself comes on another watch, which can lag.
	if _, err := s.firstAnswer(huge, time.Second)(ctx, stopwatch{start: time.Now()}); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	c, err := measured()
	if err != nil {
		return err
	}
	s.add(results.AffinityCPU, c.cpu.Seconds())
	if err := s.timeReturningClients(small, huge); err != nil {
		return err
	}
	return s.worstLag(ctx, results.AffinityLag, nil)
}

// timeReturningClients takes many clients, since on iptables the time depends on
// where in the chain a client's endpoint is.
func (s *session) timeReturningClients(small, huge *dataset.Service) error {
	for i := range s.scaled(affinityClients) {
		client, err := s.node.AddPod(fmt.Sprint("client", i))
		if err != nil {
			return err
		}
		if err := errors.Join(
			s.timeConnect(client, "", small), s.timeConnect(client, results.AffinityConnectSmall, small),
			s.timeConnect(client, "", huge), s.timeConnect(client, results.AffinityConnectHuge, huge),
		); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) timeConnect(client *lab.Pod, metric results.Metric, service *dataset.Service) error {
	r, err := s.probeOnce(client, service)
	if err != nil || !answers(service, r) {
		return errors.Join(err, fmt.Errorf("a Service with affinity does not answer: %+v", r))
	}
	s.add(metric, r.Took.Seconds())
	return nil
}

// probeOnce is patient: with affinity, a first packet can take the kernel long.
func (s *session) probeOnce(client *lab.Pod, service *dataset.Service) (r probe.Result, err error) {
	err = client.Do(func() error {
		r, err = s.node.server.Probe(service.IP, s.GiveUp)
		return err
	})
	return r, err
}
