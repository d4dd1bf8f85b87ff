package bench

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/sluice/sluice/test/scale/results"
)

// churnedEndpoints is the size of the Service that changes during repairs, before Options.StallSize.
const churnedEndpoints = 5000

// measureRepairsInChurn deletes elements while one huge Service changes four times a second.
func (s *session) measureRepairsInChurn(ctx context.Context) error {
	huge := s.data.NewService(s.scaled(churnedEndpoints))
	if err := s.createAndAwait(ctx, huge); err != nil {
		return err
	}
	stop := repeat(time.Second/4, func() error {
		slice := huge.Slices[rand.IntN(len(huge.Slices))]
		return s.api.setEndpoints(ctx, slice, s.data.Turn(slice, 1, 1))
	})
	return errors.Join(s.worstRepair(ctx, results.RepairInChurn, s.Samples, s.repairOfElement), stop())
}

// measureRepairsBesideNeighbour does damage while another program commits all the time.
func (s *session) measureRepairsBesideNeighbour(ctx context.Context) error {
	stop := repeat(20*time.Millisecond, func() error {
		_, err := s.node.Run("nft", "add table ip busy; delete table ip busy")
		return err
	})
	err := s.worstRepair(ctx, results.RepairBesideNeighbour, s.Starts, s.repairOfElement)
	if err == nil {
		err = s.worstRepair(ctx, results.FlushNoticed, s.Starts, s.noticeOfFlush)
	}
	return errors.Join(err, stop())
}

// repeat calls f, with pauses, until stop is called or f fails.
func repeat(pause time.Duration, f func() error) (stop func() error) {
	return background(func(ctx context.Context) error {
		for ticks := time.Tick(pause); ctx.Err() == nil; <-ticks {
			if err := f(); err != nil {
				return err
			}
		}
		return nil
	})
}

// A repairTimer does some damage, and times the proxy's answer.
type repairTimer func(context.Context) (time.Duration, error)

func (s *session) worstRepair(ctx context.Context, metric results.Metric, samples int, repair repairTimer) error {
	var worst time.Duration
	for range samples {
		took, err := repair(ctx)
		worst = max(worst, took)
		if err != nil {
			return s.addTime(metric, worst, err)
		}
	}
	return s.addTime(metric, worst, nil)
}

func (s *session) repairOfElement(ctx context.Context) (time.Duration, error) {
	service := s.data.Services[rand.IntN(len(s.data.Services))]
	if err := s.deleteElement(service); err != nil {
		return 0, err
	}
	return s.firstAnswer(service, dropTimeout)(ctx, stopwatch{start: time.Now()})
}

// noticeOfFlush times the proxy's count of a repair, and then waits for the repair.
func (s *session) noticeOfFlush(ctx context.Context) (took time.Duration, err error) {
	before, err := s.repairs()
	if err := errors.Join(err, s.flush()); err != nil {
		return 0, err
	}
	start := time.Now()
	for now := before; now == before; took = time.Since(start) {
		time.Sleep(20 * time.Millisecond)
		now, err = s.repairs()
		if err := errors.Join(err, s.stillWaiting(ctx, start)); err != nil {
			return took, err
		}
	}
	_, err = s.sweep(ctx, stopwatch{start: start})
	return took, err
}
