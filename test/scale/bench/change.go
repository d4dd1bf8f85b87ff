package bench

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// A change is an API write and the watch that sees it arrive.
type change struct {
	write func(context.Context) error
	watch watch
}

// turn is the change that takes a gauge's oldest endpoint away, gives it a new
// one, or both. With both, it is the new one that is waited for.
func (s *session) turn(gauge *dataset.Service, remove, add int) change {
	slice := gauge.Slices[0]
	next := s.data.Turn(slice, remove, add)
	c := change{write: func(ctx context.Context) error { return s.api.setEndpoints(ctx, slice, next) }}
	if add > 0 {
		c.watch = s.firstHit(gauge, next[len(next)-1])
	} else {
		c.watch = s.lastHit(gauge, slice.Endpoints[0])
	}
	return c
}

// replacement is a change that shows as a new endpoint, and keeps the gauge's size.
func (s *session) replacement() change { return s.turn(s.pick(s.data.Gauges), 1, 1) }

func (s *session) pick(gauges []*dataset.Service) *dataset.Service {
	s.nextGauge++
	return gauges[s.nextGauge%len(gauges)]
}

func isFull(gauge *dataset.Service) bool { return len(gauge.Slices[0].Endpoints) > 2 }

// newService is the change that creates a Service like the profile's others.
func (s *session) newService() change {
	service := s.data.NewService(max(1, len(s.data.Services[0].Slices[0].Endpoints)))
	service.Affinity = s.profile.Affinity
	return change{
		write: func(ctx context.Context) error { return s.api.create(ctx, service) },
		watch: s.firstAnswer(service, dropTimeout),
	}
}

// timeChange adds a sample of the time from sending the write until it shows.
// It returns how long the API server took to answer.
func (s *session) timeChange(ctx context.Context, metric results.Metric, c change) (answered time.Duration, err error) {
	group, watchCtx := errgroup.WithContext(ctx)
	sent := s.startStopwatch(metric)
	group.Go(func() error {
		took, err := c.watch(watchCtx, sent)
		return s.addTime(metric, took, err)
	})
	group.Go(func() error {
		err := c.write(ctx)
		answered = time.Since(sent.start)
		return err
	})
	err = group.Wait()
	return answered, err
}

// restMetrics names the figures of changes at rest. Empty ones are not wanted.
type restMetrics struct{ add, remove, ownCPU, write results.Metric }

func (s *session) measureChanges(ctx context.Context) error {
	err := s.addAndRemove(ctx, s.data.Gauges,
		restMetrics{results.Add, results.Remove, results.ChangeOwnCPU, results.APIWrite})
	if err != nil {
		return err
	}
	s.publish()
	for range s.Samples {
		if err := s.timeAtRest(ctx, s.newService(), results.NewService, results.NewServiceOwnCPU,
			results.APICreate); err != nil {
			return err
		}
	}
	return nil
}

// addAndRemove times single changes of a proxy at rest, and leaves it at rest.
func (s *session) addAndRemove(ctx context.Context, gauges []*dataset.Service, m restMetrics) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	for range s.Samples {
		gauge := s.pick(gauges)
		for range 2 { // There and back: one addition and one removal.
			if err := s.toggle(ctx, gauge, m); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) toggle(ctx context.Context, gauge *dataset.Service, m restMetrics) error {
	metric, remove, add := m.add, 0, 1
	if isFull(gauge) {
		metric, remove, add = m.remove, 1, 0
	}
	return s.timeAtRest(ctx, s.turn(gauge, remove, add), metric, m.ownCPU, m.write)
}

// timeAtRest is timeChange with the proxy's CPU time until it rests again, and the API server's time.
func (s *session) timeAtRest(ctx context.Context, c change, metric, ownCPU, write results.Metric) error {
	measured := s.meter()
	answered, err := s.timeChange(ctx, metric, c)
	if err != nil {
		return err
	}
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	used, err := measured()
	s.add(ownCPU, used.ownCPU.Seconds())
	s.add(write, answered.Seconds())
	return err
}
