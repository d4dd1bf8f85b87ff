package proxier

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/wakeup"
)

// warmupTick is the clock of all slow starts, so that their steps share writes.
const warmupTick = 250 * time.Millisecond

// warmups is model.Warmups for several goroutines.
type warmups struct {
	mu    sync.Mutex
	state *model.Warmups
	begun chan struct{}
}

func newWarmups() *warmups { return &warmups{state: model.NewWarmups(), begun: make(chan struct{}, 1)} }

func (w *warmups) follow(objects model.Snapshot, changes []model.Change, wasComplete bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.state.Follow(objects, changes, wasComplete, time.Now())
	if w.state.UnderWay() {
		wakeup.Send(w.begun)
	}
}

func (w *warmups) of(name model.Name) func(netip.Addr) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.state.Of(name)
}

// run asks for new weights as endpoints warm up, until ctx ends.
func (w *warmups) run(ctx context.Context, families []*family) {
	var next <-chan time.Time // nil while nothing warms up
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.begun:
			if next == nil {
				next = time.After(warmupTick)
			}
		case <-next:
			w.mu.Lock()
			warmer, underWay := w.state.Advance(time.Now()), w.state.UnderWay()
			w.mu.Unlock()
			for _, f := range families {
				f.weights.warmed(warmer)
			}
			next = nil
			if underWay {
				next = time.After(warmupTick)
			}
		}
	}
}
