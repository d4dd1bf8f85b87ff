package bench

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/scale/results"
)

const (
	rivalHolds, rivalRests = 900 * time.Millisecond, 100 * time.Millisecond
	lockSampleInterval     = 10 * time.Millisecond
	// deliveryTime lets the last write reach the proxy before the lock is released.
	deliveryTime = 200 * time.Millisecond
)

// withLock runs f while it holds the node's xtables lock, as flock(2)'s how says.
func (n *node) withLock(how int, f func() error) error {
	file, err := os.OpenFile(n.LockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.Flock(int(file.Fd()), how); err != nil {
		return err
	}
	return f()
}

// sampleLock finds the share of the time, until stop is called, in which a legacy proxy holds the lock.
func (s *session) sampleLock() (stop func() error) {
	if s.proxy.Mode != modeLegacy {
		return func() error { return nil }
	}
	return background(func(ctx context.Context) error {
		held, looks := 0, 0
		for ; looks == 0 || sleep(ctx, lockSampleInterval) == nil; looks++ {
			err := s.node.withLock(unix.LOCK_SH|unix.LOCK_NB, func() error { return nil })
			if errors.Is(err, unix.EWOULDBLOCK) {
				held++
			} else if err != nil {
				return err
			}
		}
		s.add(results.LockShare, float64(held)/float64(looks))
		return nil
	})
}

func (s *session) measureLock(ctx context.Context) error {
	if err := s.measureLongHold(ctx); err != nil {
		return err
	}
	s.publish()
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	stopRival := background(func(ctx context.Context) error {
		for ctx.Err() == nil {
			if err := s.node.withLock(unix.LOCK_EX, func() error { time.Sleep(rivalHolds); return nil }); err != nil {
				return err
			}
			time.Sleep(rivalRests)
		}
		return nil
	})
	_, err := s.runChurn(ctx,
		churn{duration: s.Churn, update: s.randomUpdate, gauges: s.data.Gauges, lag: results.LockRival})
	return errors.Join(err, stopRival())
}

func (s *session) measureLongHold(ctx context.Context) error {
	if err := s.awaitQuiet(ctx); err != nil {
		return err
	}
	s.logf("holding the lock for %v", s.Hold)
	var newest change
	err := s.node.withLock(unix.LOCK_EX, func() error {
		if _, err := s.runChurn(ctx, churn{duration: s.Hold, update: s.randomUpdate}); err != nil {
			return err
		}
		newest = s.replacement()
		if err := newest.write(ctx); err != nil {
			return err
		}
		return sleep(ctx, deliveryTime)
	})
	if err != nil {
		return err
	}
	took, err := newest.watch(ctx, stopwatch{start: time.Now()})
	return s.addTime(results.LockRelease, took, err)
}
