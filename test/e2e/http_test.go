package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice/sluice/test/lab"
)

func (w *world) awaitStatus(url string, status int) {
	w.Helper()
	w.eventually(func() error { return w.a.ExpectStatus(url, status) })
}

// getJSON fetches a health reply, which must have upstream's headers and no
// field that T lacks.
func getJSON[T any](w *world, from *lab.Namespace, url string) (response lab.Response, body T) {
	w.Helper()
	response, err := from.Get(url)
	w.must(err)
	h := response.Header
	if h.Get("Content-Type") != "application/json" || h.Get("X-Content-Type-Options") != "nosniff" {
		w.Errorf("%s has the headers %v, want JSON and nosniff", url, h)
	}
	decoder := json.NewDecoder(strings.NewReader(response.Body))
	decoder.DisallowUnknownFields()
	w.must(decoder.Decode(&body))
	return response, body
}

type healthBody struct {
	LastUpdated, CurrentTime time.Time
	NodeEligible             *bool
	Healthy                  bool
	Status                   map[lab.Family]struct {
		LastUpdated time.Time
		Healthy     bool
	}
}

// health asks from outside, as a load balancer does.
func (w *world) health(path string) (int, healthBody) {
	w.Helper()
	response, body := getJSON[healthBody](w, w.outside, fmt.Sprint("http://", w.a.IPs.Port(lab.IPv4, 10256), path))
	return response.Status, body
}

func taintForRemoval(n *corev1.Node) {
	n.Spec.Taints = []corev1.Taint{{Key: "ToBeDeletedByClusterAutoscaler", Effect: corev1.TaintEffectNoSchedule}}
}

func TestHealthEndpoints(t *testing.T) {
	scenario(t, func(w *world) {
		w.service("web", ready(w.a1))
		w.start()
		w.awaitStatus(lab.HealthURL+"/healthz", http.StatusOK)
		_, body := w.health("/healthz")
		if body.NodeEligible == nil || !*body.NodeEligible || !body.Healthy || body.CurrentTime.IsZero() {
			w.Errorf("/healthz is %+v, want healthy and eligible", body)
		}
		for _, family := range lab.Families {
			if got := body.Status[family]; !got.Healthy || got.LastUpdated.IsZero() {
				w.Errorf("%s is %+v, want healthy and updated", family, got)
			}
		}

		w.updateNode(taintForRemoval)
		w.awaitStatus(lab.HealthURL+"/healthz", http.StatusServiceUnavailable)
		if _, body := w.health("/healthz"); body.NodeEligible == nil || *body.NodeEligible || !body.Healthy {
			w.Errorf("/healthz is %+v, want healthy but not eligible", body)
		}
		if status, body := w.health("/livez"); status != http.StatusOK || body.NodeEligible != nil {
			w.Errorf("/livez is %d %+v, want 200 without nodeEligible", status, body)
		}

		w.updateNode(func(n *corev1.Node) { n.Spec.Taints, n.Finalizers = nil, []string{"example.com/hold"} })
		w.awaitStatus(lab.HealthURL+"/healthz", http.StatusOK)
		w.must(controlPlane.Client.CoreV1().Nodes().Delete(w.Context(), w.a.Name, metav1.DeleteOptions{}))
		w.awaitStatus(lab.HealthURL+"/healthz", http.StatusServiceUnavailable)
	})
}

func healthCheckURL(ips lab.IPs, family lab.Family, service *corev1.Service) string {
	return fmt.Sprint("http://", ips.Port(family, service.Spec.HealthCheckNodePort), "/any/path")
}

type healthCheckBody struct {
	Service             struct{ Namespace, Name string }
	LocalEndpoints      int
	ServiceProxyHealthy bool
}

func (w *world) expectHealthCheck(service *corev1.Service, status, endpoints int) {
	w.Helper()
	want := healthCheckBody{LocalEndpoints: endpoints, ServiceProxyHealthy: true}
	want.Service.Namespace, want.Service.Name = service.Namespace, service.Name
	for _, family := range lab.Families {
		response, body := getJSON[healthCheckBody](w, w.outside, healthCheckURL(w.a.IPs, family, service))
		weight := response.Header.Get("X-Load-Balancing-Endpoint-Weight")
		if response.Status != status || body != want || weight != fmt.Sprint(endpoints) {
			w.Errorf("%s: got %d %+v with weight %q, want %d %+v", family, response.Status, body, weight, status, want)
		}
	}
}

func TestHealthCheckNodePort(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.a2, w.b1), asLoadBalancer, externalLocal)
		w.updateNode(taintForRemoval)
		if w.backend != lab.NFTables { // No table of nftables can undo another's drop.
			w.iptables("-A", "INPUT", "-p", "tcp", "--dport", fmt.Sprint(web.Spec.HealthCheckNodePort), "-j", "DROP")
		}
		w.start()
		w.settle()
		w.expectHealthCheck(web, http.StatusOK, 2)

		w.setEndpoints(web, as(w.a1, terminating), w.b1.Endpoint)
		w.settle()
		w.expectHealthCheck(web, http.StatusServiceUnavailable, 0)

		w.remove(web)
		w.settle()
		w.must(w.checkHeld(web.Spec.HealthCheckNodePort, false))
	})
}

func TestMetricsPortEndpoints(t *testing.T) {
	scenario(t, func(w *world) {
		w.start("--profiling")
		for path, want := range map[string]string{
			"/healthz":      "^ok$",
			"/proxyMode":    "^iptables$",
			"/configz":      `^\{"kubeproxy\.config\.k8s\.io":\{`,
			"/metrics/slis": "process_start_time_seconds",
			"/debug/pprof/": "goroutine",
		} {
			response, err := w.a.Get(lab.MetricsURL + path)
			w.must(err)
			if response.Status != http.StatusOK || !regexp.MustCompile(want).MatchString(response.Body) {
				w.Errorf("%s answers %d %q, want %s", path, response.Status, response.Body, want)
			}
		}
		w.expect(w.outside, at(w.a.IPs, 10249).over(lab.TCP), closedPort)

		w.start()
		w.must(w.a.ExpectStatus(lab.MetricsURL+"/debug/pprof/", http.StatusNotFound))
	})
}
