package iptrestore

import (
	"context"
	"math/rand/v2"
	"time"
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

// backoff doubles from first up to limit.
type backoff struct {
	first, limit time.Duration
	step         time.Duration
}

// next returns the next step less up to a quarter, so that the programs which
// failed together do not retry together.
func (b *backoff) next() time.Duration {
	b.step = min(max(2*b.step, b.first), b.limit)
	return b.step - rand.N(b.step/4)
}

// after starts or ends the backoff, and returns the time of the next attempt.
func (b *backoff) after(ctx context.Context, err error) time.Time {
	switch {
	case err == nil:
		b.step = 0
	case ctx.Err() == nil:
		return time.Now().Add(b.next())
	}
	return time.Time{}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
