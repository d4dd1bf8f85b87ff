// Package lab builds small clusters out of network namespaces, runs a real
// control plane and any proxy binary in them, and reports where real packets
// end up. It treats the proxy as a black box, and serves tests and ordinary
// programs alike. Call Enter first.
package lab

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/host/nstest"
)

// entered guards everything that changes the process's own network namespace.
var entered bool

// Enter moves the program into throw-away namespaces by running it again; see
// nstest.Enter. Call it first in main or TestMain.
func Enter() {
	nstest.Enter()
	entered = true
}

// Eventually calls check until it returns nil, and otherwise returns its last
// error once the time is up.
func Eventually(ctx context.Context, limit time.Duration, check func() error) error {
	deadline := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("still after %v: %w", limit, err)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		case <-time.After(pause):
		}
	}
}
