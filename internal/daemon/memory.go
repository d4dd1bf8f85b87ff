package daemon

import (
	"context"
	"os"
	"runtime/debug"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// steadyGCPercent trades a little CPU for memory, which every node pays for. A
// start keeps Go's default, since it allocates a lot and must be quick.
const steadyGCPercent = 25

// trimMemory returns what the start needed, once the rules are in place.
func (d *Daemon) trimMemory(ctx context.Context) {
	ready := func(context.Context) (bool, error) { return d.relay.health().Ready, nil }
	if wait.PollUntilContextCancel(ctx, 250*time.Millisecond, false, ready) != nil {
		return
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
	debug.FreeOSMemory()
}
