package health

import (
	"encoding/json"
	"net/http"
	"slices"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/httpserver"
	"github.com/sluice/sluice/pkg/report"
)

// WithProgress adds /progress to the routes of next. Its answer is the part of
// the status that anyone may see, and its code is 200 whatever the node's health.
func WithProgress(next http.Handler, status func() report.Status) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", next)
	mux.HandleFunc("GET /progress", func(w http.ResponseWriter, r *http.Request) {
		s, uid := status(), r.URL.Query().Get("uid")
		progress := result.ProgressOf(s)
		progress.Quarantined = uid != "" && slices.ContainsFunc(s.Quarantined, func(q report.Quarantine) bool {
			return q.UID == uid
		})
		body, err := json.Marshal(progress)
		httpserver.ReplyHealth(w, true, body, err)
	})
	return mux
}
