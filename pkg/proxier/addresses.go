package proxier

import (
	"context"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/wakeup"
)

// addressRest is the least time between two readings of the addresses, whose events come in bursts.
const addressRest = 100 * time.Millisecond

// followAddresses keeps the queue's addresses up to date until ctx ends.
func (f *family) followAddresses(ctx context.Context) {
	logger, news := klog.FromContext(ctx), make(chan struct{}, 1)
	var gained atomic.Bool
	go wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := host.WatchAddresses(ctx, f.name, func(more bool) {
			gained.CompareAndSwap(false, more)
			wakeup.Send(news)
		}); err != nil {
			logger.Error(err, "Keeping the addresses last seen")
		}
	}, tick)
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		select {
		case <-ctx.Done():
			return
		case <-news:
		}
		addresses, err := host.Addresses(f.name)
		if err != nil { // A change during the reading interrupts it.
			logger.V(2).Info("Keeping the addresses last seen", "err", err)
			wakeup.Send(news)
			return
		}
		f.queue.setAddresses(addresses, ipvs.Present())
		// A flow that began while the address was not the node's has passed the NodePorts by.
		if gained.Swap(false) && f.state().commit != nil {
			f.effects.RescanFlows()
		}
	}, addressRest)
}
