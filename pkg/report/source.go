package report

import (
	"strconv"
	"time"
)

// Staleness returns a phrase such as "stale since 2026-01-31T12:00:00Z", or ""
// while the source is being followed.
func (s Source) Staleness() string {
	if s.StaleSince.IsZero() {
		return ""
	}
	return "stale since " + s.StaleSince.UTC().Format(time.RFC3339)
}

// Versions is a position in the API server's history: a resource version for
// each kind, or 0 where there is none. Versions of one kind can be compared.
type Versions struct {
	Services       uint64 `json:"services,string"`
	EndpointSlices uint64 `json:"endpointSlices,string"`
}

// ParseVersion reads a resource version. It returns 0 for one that is no number.
func ParseVersion(text string) uint64 {
	version, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0
	}
	return version
}

// Min returns the earlier version of each kind.
func (v Versions) Min(other Versions) Versions {
	return Versions{min(v.Services, other.Services), min(v.EndpointSlices, other.EndpointSlices)}
}
