package report

import "time"

// Staleness returns a phrase such as "stale since 2026-01-31T12:00:00Z", or ""
// while the source is being followed.
func (s Source) Staleness() string {
	if s.StaleSince.IsZero() {
		return ""
	}
	return "stale since " + s.StaleSince.UTC().Format(time.RFC3339)
}
