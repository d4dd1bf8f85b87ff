// Package chaos runs Sluice, on both iptables backends at once, through random
// churn and faults under traffic. It sees the proxy only from outside.
//
// The seed decides every object, fault and pause. How they interleave is up to
// the machine, so a failure may need a few runs with its seed to show again.
package chaos

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/test/lab"
)

// The defaults make the short run; hack/chaos.sh makes the long one.
var (
	seed     = flag.Uint64("seed", 0, "seed of the run; 0 picks one")
	duration = flag.Duration("duration", 10*time.Second,
		"how long to inject faults; each kind is injected at least once regardless")
	shortLived = flag.Int("services", 200, "how many short-lived Services to look for leaks with")

	requestPause = flag.Duration("pause", 100*time.Millisecond, "the pause between two requests on one route")
)

// patience bounds every wait. It is far above what Sluice promises, since faults
// pile up and the machine may be busy: this test judges outcomes, not speed.
// Many waits span a restart of the API server, for which the lab allows five minutes.
const patience = 6 * time.Minute

func TestMain(m *testing.M) {
	lab.Enter()
	os.Exit(m.Run())
}

func TestChaos(t *testing.T) {
	if *seed == 0 {
		*seed = rand.Uint64N(1_000_000) + 1
	}
	t.Logf("seed %d; to repeat: make chaos SEED=%[1]d DURATION=%v SERVICES=%d", *seed, *duration, *shortLived)
	w := newWorld(t)
	traffic := w.startTraffic()
	defer traffic.judge(t)

	w.must(w.storm(t.Context()))
	fresh := w.freshRules()
	w.expectRules(fresh)
	w.expectNoQuarantine()

	w.expectNoLeak(*shortLived)
	w.expectRules(fresh)
}

// storm churns objects for as long as any stream of faults lasts.
func (w *world) storm(ctx context.Context) error {
	all, ctx := errgroup.WithContext(ctx)
	faultsOver := make(chan struct{})
	all.Go(func() error { return w.churn(ctx, faultsOver) })
	all.Go(func() error {
		defer close(faultsOver)
		streams, ctx := errgroup.WithContext(ctx)
		streams.Go(func() error { return w.inject(ctx, "API server", w.apiFaults()) })
		streams.Go(func() error { return w.inject(ctx, "endpoints", w.endpointFaults()) })
		for _, n := range w.nodes {
			streams.Go(func() error { return w.inject(ctx, n.Name+" process", n.processFaults()) })
			streams.Go(func() error { return w.inject(ctx, n.Name+" writes", n.writeFaults()) })
			streams.Go(func() error { return w.inject(ctx, n.Name+" tables", n.flushFaults()) })
		}
		return streams.Wait()
	})
	return all.Wait()
}

// inject deals one stream's faults in shuffled rounds until the time is up.
func (w *world) inject(ctx context.Context, stream string, faults []fault) error {
	random, start := newRandom(stream), time.Now()
	for round := 0; round == 0 || time.Since(start) < *duration; round++ {
		for _, i := range random.Perm(len(faults)) {
			if err := pause(ctx, random, faults[i].calm); err != nil {
				return err
			}
			if round > 0 && time.Since(start) >= *duration {
				break
			}
			w.t.Logf("%s %s: %s", stamp(time.Now()), stream, faults[i].name)
			if err := faults[i].inject(ctx, random); err != nil {
				return fmt.Errorf("%s: %s: %w", stream, faults[i].name, err)
			}
		}
	}
	return nil
}

// newRandom gives each stream numbers of its own, which the others' pace cannot shift.
func newRandom(stream string) *rand.Rand {
	var key [32]byte
	copy(key[:], fmt.Sprint(*seed, stream))
	return rand.New(rand.NewChaCha8(key))
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// pause sleeps for a random time up to limit.
func pause(ctx context.Context, random *rand.Rand, limit time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(time.Duration(random.Int64N(int64(limit)))):
		return nil
	}
}

// stamp writes a time as the proxies' logs do.
func stamp(t time.Time) string { return t.Format("15:04:05.000") }
