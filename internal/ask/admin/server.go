// Package admin lets the command line ask the running daemon about its state,
// over a unix socket that only the daemon's own user, root, can use. The
// protocol is HTTP with JSON answers, and no request changes anything.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/httpserver"
	"github.com/sluice/sluice/pkg/report"
)

// DefaultSocket is where the daemon listens unless told otherwise.
const DefaultSocket = "/run/sluice/admin.sock"

// timeout is how long a client waits for an answer.
const timeout = 10 * time.Second

// Node answers the questions. Its methods are called concurrently.
type Node interface {
	Status() report.Status
	// ExplainContext fails for a query that it cannot understand or answer yet, and when ctx ends.
	ExplainContext(context.Context, report.Query) (report.Explanation, error)
	// ServiceNames returns namespace/name of every Service, for shell completion.
	ServiceNames() []string
	// Owners returns each frontend that has rules, with its Service, for sluice top.
	Owners() []report.Owner
}

// Run answers on the socket at path until ctx ends. While it cannot have the
// path, as when it overlaps with another daemon, it keeps trying. A failure is
// only logged: Services matter more than diagnostics.
func Run(ctx context.Context, path string, node Node) {
	logger := klog.FromContext(ctx).WithValues("path", path)
	failing := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		socket, err := Listen(path)
		if err == nil {
			if failing {
				logger.Info("The admin socket is free now")
			}
			failing = false
			err = socket.Serve(ctx, node)
		}
		if err != nil && !failing {
			failing = true
			logger.Error(err, "No admin socket, so sluice status and explain will not reach this process; retrying")
		}
	}, checkPeriod)
}

// Serve answers requests until ctx ends, and then removes the socket. It fails
// if the socket is removed or replaced meanwhile.
func (s *Socket) Serve(ctx context.Context, node Node) error {
	server := httpserver.NewPool().NewServer(handler(node))
	server.IdleTimeout = timeout
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Close()
	failed := make(chan error, 1)
	serving.Go(func() { failed <- server.Serve(s) })
	for ticks := time.Tick(checkPeriod); s.hasPath(); {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case <-ticks:
		}
	}
	return errors.New("the socket was removed or replaced")
}

func handler(node Node) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, node.Status(), nil)
	})
	mux.HandleFunc("GET /explain", func(w http.ResponseWriter, r *http.Request) {
		explanation, err := explain(r.Context(), node, r.FormValue("target"), r.FormValue("from"))
		answer(w, explanation, err)
	})
	mux.HandleFunc("GET /services", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, node.ServiceNames(), nil)
	})
	mux.HandleFunc("GET /owners", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, node.Owners(), nil)
	})
	return mux
}

func explain(ctx context.Context, node Node, target, from string) (report.Explanation, error) {
	var address netip.Addr
	if err := address.UnmarshalText([]byte(from)); err != nil {
		return report.Explanation{}, err
	}
	explanation, err := node.ExplainContext(ctx, report.Query{Target: target, From: address})
	status := node.Status()
	stale := status.Source.Staleness()
	switch {
	case err != nil && !status.Synced && stale != "":
		err = fmt.Errorf("%w: its source of Services fails, and any rules are %s or earlier: %s", ErrNotReady, stale,
			status.Source.Error)
	case err != nil && !status.Synced:
		err = fmt.Errorf("%w: %w", ErrNotReady, err)
	case stale != "":
		explanation.Notes = append(explanation.Notes,
			fmt.Sprintf("%s, so later changes are missing: %s", stale, status.Source.Error))
	}
	return explanation, err
}

func answer[T any](w http.ResponseWriter, value T, err error) {
	if errors.Is(err, ErrNotReady) {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	} else if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	body, err := json.Marshal(value)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body) // It fails only if the client has left.
}
