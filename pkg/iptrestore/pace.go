package iptrestore

import (
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// After a write, a Writer rests for a multiple of what the write cost. Changes
// gather into one batch meanwhile, and other programs get the lock.
const (
	// On legacy the cost is the time that the lock was held. Any factor above
	// 1 keeps our share of the lock below half.
	legacyRestFactor = 1.4
	// On nft the cost is the CPU time of the restores.
	nftRestFactor = 2.6
	// One huge write, such as the first, must not delay the next change for long.
	maxRest = 3 * time.Second
	// Nor must a run of writes, such as a search with Try. The limit leaves room
	// for the rests of both families.
	maxOwedRest = 2 * maxRest
)

func rest(cost time.Duration, factor float64) time.Duration {
	return min(time.Duration(float64(cost)*factor), maxRest)
}

var (
	writeBackoff = wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Cap: 15 * time.Second, Steps: math.MaxInt}
	slowBackoff  = wait.Backoff{Duration: time.Second, Factor: 2, Cap: time.Minute, Steps: math.MaxInt}
)

// retry says when to repeat something that failed.
type retry struct {
	policy, current wait.Backoff
	step            time.Duration // 0 after a success
	at              time.Time
}

// record starts, continues or ends the backoff after an attempt.
func (r *retry) record(ctx context.Context, err error) {
	switch {
	case err == nil:
		*r = retry{policy: r.policy}
	case ctx.Err() == nil:
		if r.step == 0 {
			r.current = r.policy
		}
		r.step = r.current.Step()
		// Up to a quarter less, so that programs which failed together do not retry together.
		r.at = time.Now().Add(wait.Jitter(r.step*3/4, 1.0/3))
	}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
