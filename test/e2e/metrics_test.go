package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	dto "github.com/prometheus/client_model/go"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/test/lab"
)

// shapes describes each series of a metric by all but its value.
func shapes(metric *dto.MetricFamily) map[string]bool {
	shapes := map[string]bool{}
	for _, series := range metric.GetMetric() {
		var labels []string
		for _, label := range series.GetLabel() {
			labels = append(labels, label.GetName()+"="+label.GetValue())
		}
		var bounds []float64
		for _, bucket := range series.GetHistogram().GetBucket() {
			bounds = append(bounds, bucket.GetUpperBound())
		}
		shapes[fmt.Sprint(metric.GetType(), labels, bounds)] = true
	}
	return shapes
}

// changeEndpoints is setEndpoints with the time stamp that the EndpointSlice
// controller adds.
func (w *world) changeEndpoints(service *corev1.Service, members ...member) {
	w.Helper()
	for _, family := range lab.Families {
		slice := sliceOf(service, family, members...)
		slice.Annotations = map[string]string{
			corev1.EndpointsLastChangeTriggerTime: time.Now().Format(time.RFC3339Nano),
		}
		w.putSlice(slice)
	}
}

func TestEveryUpstreamMetricIsThere(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort, externalLocal)
		w.startOn(w.a, w.optionsFor(setup{true, string(w.backend)}, w.backend))
		upstream := w.startOn(w.b, w.optionsFor(setup{false, string(w.backend)}, w.backend))
		w.changeEndpoints(web, w.b1.Endpoint)
		w.settle()
		for _, node := range []*lab.Node{w.a, w.b} {
			w.must(node.ExpectStatus(lab.HealthURL+"/healthz", http.StatusOK))
			w.must(node.ExpectStatus(lab.HealthURL+"/livez", http.StatusOK))
		}

		theirs, err := upstream.Metrics()
		w.must(err)
		maps.DeleteFunc(theirs, func(name string, _ *dto.MetricFamily) bool {
			return !strings.HasPrefix(name, "kubeproxy_")
		})
		if len(theirs) < 12 {
			w.Fatalf("upstream has only %v", slices.Sorted(maps.Keys(theirs)))
		}
		ours := w.metrics()
		for name, metric := range theirs {
			want, got := shapes(metric), shapes(ours[name])
			if slices.ContainsFunc(slices.Collect(maps.Keys(want)), func(shape string) bool { return !got[shape] }) {
				w.Errorf("%s lacks series (-upstream +sluice):\n%s", name, cmp.Diff(want, got))
			}
		}
	})
}

func TestMetricValues(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort, externalLocal)
		w.start()
		w.settle()
		w.changeEndpoints(web, w.b1.Endpoint)
		w.settle()
		w.must(w.a.ExpectStatus(lab.HealthURL+"/livez", http.StatusOK))

		metrics := w.metrics()
		for series, want := range map[string]float64{
			"network_programming_duration_seconds ip_family=IPv6":                              1,
			"sync_proxy_rules_no_local_endpoints_total ip_family=IPv4 traffic_policy=external": 2, // TCP and UDP
			"sync_proxy_rules_no_local_endpoints_total ip_family=IPv4 traffic_policy=internal": 0,
			"sync_proxy_rules_iptables_restore_failures_total":                                 0,
			"proxy_livez_total code=200":                                                       1,
		} {
			fields := strings.Fields(series)
			if got := metrics.Sum("kubeproxy_"+fields[0], fields[1:]...); got != want {
				w.Errorf("%s is %v, want %v", series, got, want)
			}
		}
	})
}
