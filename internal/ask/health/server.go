package health

import (
	"net/http"
	"time"
)

// NewServer returns a server for handler with the time-outs and header limit
// that every server of Sluice has: most of them face the network, and a silent
// client must not keep a descriptor.
func NewServer(handler http.Handler) *http.Server {
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      time.Minute, // net/http/pprof extends it for a long profile.
		IdleTimeout:       90 * time.Second,
		MaxHeaderBytes:    32 << 10,
	}
}

// reply sends a JSON health answer: 200 if ok, otherwise 503.
func reply(w http.ResponseWriter, ok bool, body []byte, encodeErr error) {
	if encodeErr != nil {
		http.Error(w, encodeErr.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(statusCode(ok))
	_, _ = w.Write(body) // A prober that hung up needs no answer.
}

func statusCode(ok bool) int {
	if ok {
		return http.StatusOK
	}
	return http.StatusServiceUnavailable
}
