package health

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/sluice/sluice/pkg/report"
)

func TestProgressTellsNothingOfServices(t *testing.T) {
	now := time.Now()
	status := report.Status{
		Time: now, Version: "v1", Node: "secret", Synced: true,
		Committed: report.Versions{Services: 7, EndpointSlices: 1 << 60},
		Source:    report.Source{Kind: report.SourceAPI, Location: "secret", Error: "secret"},
		Families: []report.Family{
			{Name: "IPv4", Services: 41, Pending: 42, PendingSince: now.Add(-3 * time.Second),
				Backoff: &report.Backoff{Error: "secret"}},
			{Name: "IPv6", Unavailable: "secret"},
		},
		Quarantined: []report.Quarantine{{Service: "secret/secret", UID: "known"}, {Service: "secret/other"}},
	}
	handler := WithProgress(http.NotFoundHandler(), func() report.Status { return status })
	const public = `{"version":"v1","source":"api","healthy":false,"synced":true,"families":["IPv4"],` +
		`"committed":{"services":"7","endpointSlices":"1152921504606846976"},"pendingSeconds":3,` +
		`"troubles":["quarantine","source failing","writes failing"]`
	for query, want := range map[string]string{
		"": public + "}", "?uid=": public + "}", "?uid=secret/secret": public + "}",
		"?uid=known": public + `,"quarantined":true}`,
	} {
		got := httptest.NewRecorder()
		handler.ServeHTTP(got, httptest.NewRequest(http.MethodGet, "/progress"+query, nil))
		if got.Code != http.StatusOK || got.Body.String() != want {
			t.Errorf("/progress%s: %d %s\nwant 200 %s", query, got.Code, got.Body, want)
		}
	}
}
