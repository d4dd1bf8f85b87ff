package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/test/scale/dataset"
	"github.com/sluice/sluice/test/scale/results"
)

// markerEvery makes one update in nine a timed one. They follow the clock and
// not each other, so they meet the proxy at every point of its cycle.
const markerEvery = 9

// churnWriters is the most untimed updates that are on their way at once.
const churnWriters = 8

// churn is a stream of slice updates at Options.ChurnRate.
type churn struct {
	duration time.Duration
	// update writes one of the updates that are not timed.
	update func(context.Context) error
	// gauges take the timed ones. Without gauges, none is timed.
	gauges      []*dataset.Service
	lag, remove results.Metric
}

func (s *session) randomUpdate(ctx context.Context) error {
	slice, endpoints := s.data.Churn()
	return s.api.setEndpoints(ctx, slice, endpoints)
}

// overlappingUpdates is randomUpdate without the wait for the API server's answer,
// which would cap the rate at a few hundred a second. Each slice's writes stay in order.
func (s *session) overlappingUpdates(ctx context.Context) (update func(context.Context) error, wait func() error) {
	writes, ctx := errgroup.WithContext(ctx)
	writes.SetLimit(churnWriters)
	latest := map[*dataset.Slice]chan struct{}{}
	return func(context.Context) error {
		slice, endpoints := s.data.Churn()
		if earlier := latest[slice]; earlier != nil {
			<-earlier
		}
		write, done := s.api.stageEndpoints(slice, endpoints), make(chan struct{})
		latest[slice] = done
		writes.Go(func() error {
			defer close(done)
			return write(ctx)
		})
		return ctx.Err()
	}, writes.Wait
}

func (s *session) measureChurn(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	stopSampling := s.sampleLock()
	update, awaitWrites := s.overlappingUpdates(ctx)
	c, err := s.runChurn(ctx, churn{s.Churn, update, s.data.Gauges, results.ChurnLag, results.ChurnRemove})
	if err := errors.Join(err, awaitWrites(), stopSampling()); err != nil {
		return err
	}
	updates := float64(s.updatesIn(s.Churn))
	if lags := slices.Sorted(slices.Values(s.samples[results.ChurnLag])); len(lags) > 0 {
		s.add(results.ChurnLagTail, lags[len(lags)*99/100])
	}
	s.add(results.ChurnCPU, c.cores(c.cpu))
	s.add(results.ChurnOwnCPU, c.ownCPU.Seconds()/updates)
	s.add(results.ChurnRate, updates/c.wall.Seconds())
	s.add(results.HarnessCPU, c.cores(c.harnessCPU))
	return nil
}

// runChurn returns the cost of the churn's duration. The stream goes on after
// that, untimed, until the last timed update has shown.
func (s *session) runChurn(ctx context.Context, c churn) (spent cost, err error) {
	ctx, cancel := context.WithCancel(ctx)
	m := newMarkers(s, c)
	defer func() {
		cancel()
		if failed := m.watches.Wait(); err == nil {
			err = failed
		}
	}()
	updates, start, measured := s.updatesIn(c.duration), time.Now(), s.meter()
	for i := 0; ; i++ {
		err = sleep(ctx, time.Until(start.Add(time.Duration(i)*time.Second/time.Duration(s.ChurnRate))))
		if err != nil {
			return spent, err
		}
		if i == updates {
			spent, err = measured()
			if err != nil {
				return spent, err
			}
		}
		switch {
		case i >= updates && len(m.free) == len(c.gauges):
			return spent, nil
		case i < updates && i%markerEvery == markerEvery-1 && len(m.free) > 0:
			err = m.send(ctx)
		default:
			err = c.update(ctx)
		}
		if err != nil {
			return spent, err
		}
	}
}

// markers are the timed updates of a churn.
type markers struct {
	session *session
	churn   churn
	free    chan *dataset.Service // The gauges that no watch is on.
	full    int                   // How many markers found a full gauge.
	watches errgroup.Group
}

func newMarkers(s *session, c churn) *markers {
	m := &markers{session: s, churn: c, free: make(chan *dataset.Service, len(c.gauges))}
	for _, gauge := range c.gauges {
		m.free <- gauge
	}
	return m
}

// send adds an endpoint to the next free gauge or, if that is full, in turn removes and replaces one.
func (m *markers) send(ctx context.Context) error {
	gauge := <-m.free
	metric, remove, add := m.churn.lag, 0, 1
	if isFull(gauge) {
		remove = 1
		m.full++
		if m.full%2 == 1 {
			metric, add = m.churn.remove, 0
		}
	}
	c := m.session.turn(gauge, remove, add)
	sent := m.session.startStopwatch(metric)
	m.watches.Go(func() error {
		defer func() { m.free <- gauge }()
		took, err := c.watch(ctx, sent)
		if err := m.session.addTime(metric, took, err); !errors.Is(err, errGaveUp) {
			return err
		}
		return nil
	})
	return c.write(ctx)
}
