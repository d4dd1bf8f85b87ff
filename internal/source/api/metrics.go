package api

import (
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/component-base/metrics"
)

type sourceMetrics struct {
	contactAge    metrics.GaugeFunc
	lists, errors *metrics.CounterVec
}

func newMetrics(contactAge func() time.Duration) *sourceMetrics {
	return &sourceMetrics{
		contactAge: metrics.NewGaugeFunc(&metrics.GaugeOpts{
			Name: "sluice_api_last_contact_age_seconds",
			Help: "Time since the API server last sent data; up to 90 seconds on an idle cluster.",
		}, func() float64 { return contactAge().Seconds() }),
		lists: metrics.NewCounterVec(&metrics.CounterOpts{
			Name: "sluice_api_lists_total",
			Help: "Complete lists read from the API server. Each after the first is a watch that could not be resumed.",
		}, []string{"resource"}),
		errors: metrics.NewCounterVec(&metrics.CounterOpts{
			Name: "sluice_api_errors_total",
			Help: "List and watch requests that failed.",
		}, []string{"resource", "cause"}),
	}
}

// Register adds the Source's metrics to a registry. Call it before Run.
func (s *Source) Register(registry metrics.KubeRegistry) {
	registry.Registerer().MustRegister(s.metrics.contactAge)
	registry.MustRegister(s.metrics.lists, s.metrics.errors)
	// Each series exists from the start, so that its first increase shows.
	for _, f := range s.feeds {
		s.metrics.lists.WithLabelValues(f.resource)
		for _, cause := range causes {
			s.metrics.errors.WithLabelValues(f.resource, cause)
		}
	}
}

const causeExpired = "expired"

// causes is all that cause returns.
var causes = []string{"throttled", causeExpired, "denied", "server", "connection"}

// cause sorts a request's error into a few label values.
func cause(err error) string {
	var status apierrors.APIStatus
	switch {
	case apierrors.IsTooManyRequests(err):
		return "throttled"
	case apierrors.IsResourceExpired(err), apierrors.IsGone(err):
		return causeExpired
	case apierrors.IsUnauthorized(err), apierrors.IsForbidden(err):
		return "denied"
	case errors.As(err, &status):
		return "server"
	default:
		return "connection"
	}
}
