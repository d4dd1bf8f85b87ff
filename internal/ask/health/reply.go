package health

import "net/http"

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
