package httpserver

import "net/http"

// ReplyHealth sends a JSON health answer: 200 if ok, otherwise 503.
func ReplyHealth(w http.ResponseWriter, ok bool, body []byte, encodeErr error) {
	if encodeErr != nil {
		http.Error(w, encodeErr.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(HealthCode(ok))
	_, _ = w.Write(body) // A prober that hung up needs no answer.
}

// HealthCode is the status of a health answer.
func HealthCode(ok bool) int {
	if ok {
		return http.StatusOK
	}
	return http.StatusServiceUnavailable
}
