// Package admin lets the command line ask the running daemon about its state,
// over a unix socket that only the daemon's own user, root, can use. The
// protocol is HTTP with JSON answers, and no request changes anything.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

// DefaultSocket is where the daemon listens unless told otherwise.
const DefaultSocket = "/run/sluice/admin.sock"

// timeout bounds each request, on both sides.
const timeout = 10 * time.Second

// Node answers the questions. Its methods are called concurrently.
type Node interface {
	Status() report.Status
	// Explain fails only for a query that it cannot understand or answer yet.
	Explain(report.Query) (report.Explanation, error)
}

// ServiceLister is a Node that can also name its Services, for shell completion.
type ServiceLister interface {
	// ServiceNames returns namespace/name of every Service.
	ServiceNames() []string
}

// Server is a bound socket.
type Server struct {
	listener net.Listener
}

// Serve answers requests until ctx ends, and then removes the socket.
func (s *Server) Serve(ctx context.Context, node Node) error {
	server := &http.Server{
		Handler:      handler(node),
		ReadTimeout:  timeout,
		WriteTimeout: timeout,
		IdleTimeout:  timeout,
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func handler(node Node) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		answer(w, node.Status(), nil)
	})
	mux.HandleFunc("GET /explain", func(w http.ResponseWriter, r *http.Request) {
		explanation, err := explain(node, r.FormValue("target"), r.FormValue("from"))
		answer(w, explanation, err)
	})
	if lister, ok := node.(ServiceLister); ok {
		mux.HandleFunc("GET /services", func(w http.ResponseWriter, _ *http.Request) {
			answer(w, lister.ServiceNames(), nil)
		})
	}
	return mux
}

func explain(node Node, target, from string) (report.Explanation, error) {
	var address netip.Addr
	if err := address.UnmarshalText([]byte(from)); err != nil {
		return report.Explanation{}, err
	}
	return node.Explain(report.Query{Target: target, From: address})
}

func answer[T any](w http.ResponseWriter, value T, err error) {
	if err != nil {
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
