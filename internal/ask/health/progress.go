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
		body, err := json.Marshal(progress(status(), r.URL.Query().Get("uid")))
		httpserver.ReplyHealth(w, true, body, err)
	})
	return mux
}

// progress takes no text from the status that an API object or an error could
// have shaped, since the port has no authentication.
func progress(s report.Status, uid string) result.Progress {
	p := result.Progress{
		Version: s.Version, Dataplane: s.Dataplane, Source: s.Source.Kind,
		Healthy: s.Healthy, Synced: s.Synced, Committed: s.Committed,
		Quarantined: uid != "" && slices.ContainsFunc(s.Quarantined, func(q report.Quarantine) bool {
			return q.UID == uid
		}),
	}
	var failing, repairing bool
	for _, f := range s.Families {
		if f.Unavailable == "" {
			p.Families = append(p.Families, f.Name)
		}
		if !f.PendingSince.IsZero() {
			p.PendingSeconds = max(p.PendingSeconds, s.Time.Sub(f.PendingSince).Abs().Seconds())
		}
		failing, repairing = failing || f.Backoff != nil, repairing || f.Repairing
	}
	for trouble, present := range map[result.Trouble]bool{
		result.TroubleSource:      s.Source.Error != "",
		result.TroubleNodeMissing: s.NodeMissing,
		result.TroubleWrites:      failing,
		result.TroubleLock:        s.Lock != nil,
		result.TroubleRepair:      repairing,
		result.TroubleOtherProxy:  s.OtherProxy != nil,
		result.TroubleQuarantine:  len(s.Quarantined) > 0,
	} {
		if present {
			p.Troubles = append(p.Troubles, trouble)
		}
	}
	slices.Sort(p.Troubles)
	return p
}
