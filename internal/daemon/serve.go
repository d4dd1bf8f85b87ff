package daemon

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/httpserver"
)

// bindRetryPeriod is short because a predecessor frees the port within moments.
const bindRetryPeriod = time.Second

// endpoint is one of the daemon's HTTP servers.
type endpoint struct {
	name    string
	address string
	handler http.Handler
	// failureReason names the event for a bind that ends the daemon.
	failureReason string
	// bound, if set, is called when the address has come free.
	bound func()

	listener net.Listener
}

func (e *endpoint) listen() (err error) {
	e.listener, err = net.Listen("tcp", e.address)
	if err != nil {
		return fmt.Errorf("start the %s server: %w", e.name, err)
	}
	return nil
}

// serve answers until ctx ends, and binds whenever it has no listener.
func (e *endpoint) serve(ctx context.Context) {
	logger := klog.FromContext(ctx).WithValues("server", e.name, "address", e.address)
	for {
		if e.listener != nil {
			logger.V(1).Info("Serving HTTP")
			server := httpserver.NewPool().NewServer(e.handler)
			stop := context.AfterFunc(ctx, func() { _ = server.Close() })
			err := server.Serve(e.listener)
			if !stop() {
				return
			}
			logger.Error(err, "An HTTP server failed; starting it again")
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(bindRetryPeriod):
		}
		if e.listen() == nil {
			logger.Info("The address is free now")
			if e.bound != nil {
				e.bound()
			}
		}
	}
}
