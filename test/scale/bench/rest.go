package bench

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/test/scale/results"
)

func (s *session) measureMemory(ctx context.Context) error {
	return s.addMemoryAtRest(ctx, results.Memory)
}

func (s *session) addMemoryAtRest(ctx context.Context, metric results.Metric) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	sample, err := s.usage()
	s.add(metric, float64(sample.OwnRSS))
	return err
}

func (s *session) measurePeak(context.Context) error {
	s.add(results.PeakMemory, float64(s.peak.Bytes()))
	return nil
}

// atRest is the cost of Options.Idle without any change.
func (s *session) atRest(ctx context.Context) (cost, error) {
	if s.restCost != nil {
		return *s.restCost, nil
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return cost{}, err
	}
	s.logf("resting for %v", s.Idle)
	measured := s.meter()
	if err := sleep(ctx, s.Idle); err != nil {
		return cost{}, err
	}
	c, err := measured()
	s.restCost = &c
	return c, err
}

func (s *session) measureIdle(ctx context.Context) error {
	c, err := s.atRest(ctx)
	if err == nil {
		s.add(results.IdleCPU, c.cores(c.cpu))
	}
	return err
}

func (s *session) measureAPI(ctx context.Context) error {
	s.add(results.APIStartRequests, float64(s.startCost.requests))
	s.add(results.APIStartBytes, float64(s.startCost.bytes))
	c, err := s.atRest(ctx)
	if err != nil {
		return err
	}
	s.add(results.APIRestRequests, float64(c.requests)/c.wall.Minutes())
	s.add(results.APIRestBytes, float64(c.bytes)/c.wall.Minutes())
	s.publish()

	measured := s.meter()
	if err := s.api.restart(ctx); err != nil {
		return err
	}
	// A new Service shows only once both the Service and the slice watch are back.
	if _, err := s.timeChange(ctx, results.APIRestartLag, s.newService()); err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	c, err = measured()
	s.add(results.APIRestartRequests, float64(c.requests))
	s.add(results.APIRestartBytes, float64(c.bytes))
	return err
}

// measureExplain times the whole command, as an operator waits for it.
func (s *session) measureExplain(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	for range s.Samples {
		service := s.data.Services[rand.IntN(len(s.data.Services))]
		for metric, flag := range map[results.Metric]string{
			results.Explain: "--counters=true", results.ExplainNoCounters: "--counters=false",
		} {
			cmd := s.node.Command(s.proxy.Binary, "explain", flag, service.Namespace+"/"+service.Name)
			start := time.Now()
			// The exit code also tells the verdict, which for an empty Service is not "forwarded".
			if out, err := s.node.Output(cmd); err != nil && (out == "" || len(service.Endpoints()) > 0) {
				return err
			}
			s.add(metric, time.Since(start).Seconds())
		}
	}
	return nil
}
