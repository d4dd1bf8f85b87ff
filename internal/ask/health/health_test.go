package health

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/testutil"

	"github.com/sluice/sluice/pkg/report"
)

var earlier, later = time.Unix(1000, 5).UTC(), time.Unix(2000, 0).UTC()

func state(healthy, eligible, ready bool) report.Health {
	return report.Health{Families: []report.FamilyHealth{
		{Family: "IPv4", LastUpdated: earlier, Healthy: true}, {Family: "IPv6", LastUpdated: later, Healthy: healthy},
	}, NodeEligible: eligible, Ready: ready}
}

func request(h http.Handler, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w
}

func TestCodesAndCounters(t *testing.T) {
	var current report.Health
	registry := metrics.NewKubeRegistry()
	h := NewHandler(func() report.Health { return current }, registry)
	for name, c := range map[string]struct {
		state report.Health
		want  [3]int
	}{
		"starting":         {report.Health{}, [3]int{503, 200, 503}},
		"not yet written":  {state(true, true, false), [3]int{200, 200, 503}},
		"fine":             {state(true, true, true), [3]int{200, 200, 200}},
		"node is draining": {state(true, false, true), [3]int{503, 200, 200}},
		"one family stuck": {state(false, true, true), [3]int{503, 503, 503}},
	} {
		current = c.state
		for i, path := range []string{"/healthz", "/livez", "/readyz"} {
			w := request(h, path)
			if w.Code != c.want[i] || w.Header().Get("Content-Type") != "application/json" ||
				w.Header().Get("X-Content-Type-Options") != "nosniff" {
				t.Errorf("%s: %s = %d %v, want %d", name, path, w.Code, w.Header(), c.want[i])
			}
		}
	}
	want := `
# HELP kubeproxy_proxy_healthz_total [ALPHA] Answers of /healthz, by HTTP status.
# TYPE kubeproxy_proxy_healthz_total counter
kubeproxy_proxy_healthz_total{code="200"} 2
kubeproxy_proxy_healthz_total{code="503"} 3
# HELP kubeproxy_proxy_livez_total [ALPHA] Answers of /livez, by HTTP status.
# TYPE kubeproxy_proxy_livez_total counter
kubeproxy_proxy_livez_total{code="200"} 4
kubeproxy_proxy_livez_total{code="503"} 1
`
	err := testutil.GatherAndCompare(registry, strings.NewReader(want), "kubeproxy_proxy_healthz_total",
		"kubeproxy_proxy_livez_total")
	if err != nil {
		t.Error(err)
	}
}

func TestBodies(t *testing.T) {
	const families = `"status":{"IPv4":{"lastUpdated":"1970-01-01T00:16:40.000000005Z","healthy":true},` +
		`"IPv6":{"lastUpdated":"1970-01-01T00:33:20Z","healthy":`
	for _, c := range []struct {
		path  string
		state report.Health
		want  string
	}{
		{"/healthz", state(true, true, true),
			`{"lastUpdated":NOW,"currentTime":NOW,"nodeEligible":true,"healthy":true,` + families + `true}}}`},
		{"/healthz", state(true, false, true),
			`{"lastUpdated":"1970-01-01T00:33:20Z","currentTime":NOW,"nodeEligible":false,"healthy":true,` + families +
				`true}}}`},
		{"/livez", state(false, true, true),
			`{"lastUpdated":"1970-01-01T00:33:20Z","currentTime":NOW,"healthy":false,` + families + `false}}}`},
		{"/readyz", state(true, false, true),
			`{"lastUpdated":NOW,"currentTime":NOW,"ready":true,"healthy":true,` + families + `true}}}`},
	} {
		body := request(NewHandler(func() report.Health { return c.state }, metrics.NewKubeRegistry()), c.path).Body
		var parsed struct{ CurrentTime json.RawMessage }
		if err := json.Unmarshal(body.Bytes(), &parsed); err != nil {
			t.Fatal(err)
		}
		if got := strings.ReplaceAll(body.String(), string(parsed.CurrentTime), "NOW"); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.path, got, c.want)
		}
	}
}
