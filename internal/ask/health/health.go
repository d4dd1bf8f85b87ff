// Package health answers kubelets and load balancers about the node's health, with
// kube-proxy's bodies, headers and status codes.
package health

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"k8s.io/component-base/metrics"

	"github.com/sluice/sluice/internal/httpserver"
	"github.com/sluice/sluice/pkg/report"
)

type nodeBody struct {
	LastUpdated  time.Time             `json:"lastUpdated"`
	CurrentTime  time.Time             `json:"currentTime"`
	NodeEligible *bool                 `json:"nodeEligible,omitempty"`
	Ready        *bool                 `json:"ready,omitempty"`
	Healthy      bool                  `json:"healthy"`
	Status       map[string]familyBody `json:"status,omitempty"`
}

type familyBody struct {
	LastUpdated time.Time `json:"lastUpdated"`
	Healthy     bool      `json:"healthy"`
}

// NewHandler serves /healthz, /livez and /readyz from state, and counts the
// answers of the first two in registry.
func NewHandler(state func() report.Health, registry metrics.KubeRegistry) http.Handler {
	healthz, livez := newCounter("healthz"), newCounter("livez")
	registry.MustRegister(healthz, livez)

	mux := http.NewServeMux()
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) {
		s := state()
		ok := s.Healthy() && s.NodeEligible
		healthz.WithLabelValues(strconv.Itoa(httpserver.HealthCode(ok))).Inc()
		nodeBody{NodeEligible: &s.NodeEligible}.send(w, s, ok)
	})
	mux.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) {
		s := state()
		livez.WithLabelValues(strconv.Itoa(httpserver.HealthCode(s.Healthy()))).Inc()
		nodeBody{}.send(w, s, s.Healthy())
	})
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		s := state()
		nodeBody{Ready: &s.Ready}.send(w, s, s.Ready && s.Healthy())
	})
	return mux
}

func newCounter(endpoint string) *metrics.CounterVec {
	return metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      "kubeproxy",
		Name:           "proxy_" + endpoint + "_total",
		Help:           "Answers of /" + endpoint + ", by HTTP status.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"code"})
}

// send completes the body from s and writes it.
func (b nodeBody) send(w http.ResponseWriter, s report.Health, ok bool) {
	b.CurrentTime = time.Now()
	b.Healthy = s.Healthy()
	b.Status = make(map[string]familyBody, len(s.Families))
	for _, family := range s.Families {
		b.Status[family.Family] = familyBody{LastUpdated: family.LastUpdated, Healthy: family.Healthy}
		if family.LastUpdated.After(b.LastUpdated) {
			b.LastUpdated = family.LastUpdated
		}
	}
	if ok {
		// Some checkers take an old lastUpdated for a hang, though nothing needed writing.
		b.LastUpdated = b.CurrentTime
	}
	body, err := json.Marshal(b)
	httpserver.ReplyHealth(w, ok, body, err)
}
