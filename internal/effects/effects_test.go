package effects

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// The clock is synctest's, so the times are exact.
func TestOnlyALeavingNodePortMakesAWriteWait(t *testing.T) {
	nodePort, sctp := plan.Frontend{Protocol: model.TCP, Port: 30080}, plan.Frontend{Protocol: model.SCTP, Port: 30080}
	for name, c := range map[string]struct {
		leaving    plan.Frontend
		busy, want time.Duration
	}{
		"until the port is paused": {nodePort, 20 * time.Millisecond, 20 * time.Millisecond},
		"not for a port not held":  {sctp, time.Minute, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e, start := New(t.Context(), Config{}), time.Now()
				e.later(func(context.Context) { time.Sleep(c.busy) })
				go e.Run(t.Context())
				if paused := e.Leaving([]plan.Frontend{c.leaving}); paused != nil {
					<-paused
				}
				if got := time.Since(start); got != c.want {
					t.Errorf("the write waited for %v, want %v", got, c.want)
				}
				time.Sleep(c.busy)
			})
		})
	}
}
