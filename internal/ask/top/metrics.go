package top

import (
	"context"
	"maps"
	"path"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/pkg/report"
)

const (
	exportInterval = 5 * time.Second
	// overflow stands for the Services beyond the limit. It has no slash, and so is no Service's name.
	overflow = "other"
)

// exports is the share of the time for reading the conntrack table for metrics.
var exports = &budget.Budget{Share: 0.02}

// Exporter keeps metrics for each of a bounded number of Services.
type Exporter struct {
	patterns []string
	limit    int
	// named are the Services that have series of their own.
	named map[string]bool

	connections, refusals *metrics.CounterVec
	open, unanswered      *metrics.GaugeVec
}

// NewExporter registers the metrics of the Services whose namespace/name matches
// a pattern of path.Match. The first limit of them to have traffic get series of
// their own, and the rest share one.
func NewExporter(registry metrics.KubeRegistry, patterns []string, limit int) *Exporter {
	labels := []string{"service"}
	counter := func(name, help string) *metrics.CounterVec {
		return metrics.NewCounterVec(&metrics.CounterOpts{Name: name, Help: help, StabilityLevel: metrics.ALPHA},
			labels)
	}
	gauge := func(name, help string) *metrics.GaugeVec {
		return metrics.NewGaugeVec(&metrics.GaugeOpts{Name: name, Help: help, StabilityLevel: metrics.ALPHA}, labels)
	}
	e := &Exporter{
		patterns: patterns, limit: limit, named: map[string]bool{},
		connections: counter("sluice_service_connections_total",
			"Connections that this node sent to a Service's endpoints."),
		refusals: counter("sluice_service_refusals_total",
			"Connections that a Service's endpoint refused, or this node for want of one."),
		open: gauge("sluice_service_open_flows",
			"A Service's flows through this node that have had a reply and are not closed."),
		unanswered: gauge("sluice_service_unanswered_flows",
			"A Service's flows through this node that have had no reply."),
	}
	registry.MustRegister(e.connections, e.refusals, e.open, e.unanswered)
	return e
}

// Run counts until ctx ends. It logs a failure and starts again: Services matter
// more than their metrics.
func (e *Exporter) Run(ctx context.Context, owners func() []report.Owner) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := e.count(ctx, owners); ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot count the connections of Services")
		}
	}, time.Minute)
}

func (e *Exporter) count(ctx context.Context, owners func() []report.Owner) error {
	c, err := startCounter(nil, false, false)
	if err != nil {
		return err
	}
	defer c.close()
	for _, limit := range c.blind {
		klog.FromContext(ctx).Info("The metrics of Services are incomplete", "problem", limit)
	}
	var readAt time.Time
	return wait.PollUntilContextCancel(ctx, exportInterval, true, func(ctx context.Context) (bool, error) {
		taken, lost, err := c.take()
		if err != nil {
			return false, err
		}
		if lost {
			klog.FromContext(ctx).V(1).Info("Connections came faster than they could be counted")
		}
		e.addConnections(taken)
		if err := c.follow(e.choose(owners())); err != nil || time.Now().Before(readAt) {
			return false, err
		}
		began := time.Now()
		flows, err := c.flows(ctx)
		if err == nil {
			e.setFlows(flows)
		}
		readAt = time.Now().Add(exports.Rest(time.Since(began)))
		return false, err
	})
}

// choose keeps the frontends that are to be counted, and frees the series of Services that are gone.
func (e *Exporter) choose(list []report.Owner) []report.Owner {
	gone := maps.Clone(e.named)
	list = slices.DeleteFunc(list, func(o report.Owner) bool {
		delete(gone, o.Service)
		return !slices.ContainsFunc(e.patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, o.Service) // The settings have checked the pattern.
			return matches
		})
	})
	for service := range gone {
		delete(e.named, service)
		e.connections.DeleteLabelValues(service)
		e.refusals.DeleteLabelValues(service)
		e.open.DeleteLabelValues(service)
		e.unanswered.DeleteLabelValues(service)
	}
	return list
}

// series returns the name under which a Service is counted.
func (e *Exporter) series(service string) string {
	if !e.named[service] && len(e.named) >= e.limit {
		return overflow
	}
	e.named[service] = true
	return service
}

func (e *Exporter) addConnections(taken counts) {
	for _, t := range taken {
		service := e.series(t.Service)
		e.connections.WithLabelValues(service).Add(float64(t.New))
		e.refusals.WithLabelValues(service).Add(float64(t.Refused))
	}
}

func (e *Exporter) setFlows(flows counts) {
	sums := counts{}
	sums.at(subject{service: overflow})
	for service := range e.named {
		sums.at(subject{service: service})
	}
	for _, t := range flows {
		sum := sums.at(subject{service: e.series(t.Service)})
		sum.Open, sum.Unanswered = sum.Open+t.Open, sum.Unanswered+t.Unanswered
	}
	for _, sum := range sums {
		e.open.WithLabelValues(sum.Service).Set(float64(sum.Open))
		e.unanswered.WithLabelValues(sum.Service).Set(float64(sum.Unanswered))
	}
}
