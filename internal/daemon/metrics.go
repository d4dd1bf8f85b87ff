package daemon

import (
	"fmt"
	"io"
	"net/http"
	"net/http/pprof"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"k8s.io/component-base/configz"
	"k8s.io/component-base/logs"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/restclient" // rest_client_*
	"k8s.io/component-base/metrics/prometheus/slis"
	zpages "k8s.io/component-base/zpages/features"
	"k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice/sluice/internal/host/otherproxy"
)

// metricsHandler serves everything on the metrics address.
func (d *Daemon) metricsHandler(registry metrics.KubeRegistry) (http.Handler, error) {
	s := d.Settings
	mux := http.NewServeMux()

	registerBuildInfo(registry, d.Version)
	// The global registry has the Go, process and REST client metrics.
	gatherers := prometheus.Gatherers{legacyregistry.DefaultGatherer, registry}
	mux.Handle("/metrics",
		metrics.HandlerFor(gatherers, metrics.HandlerOpts{ProcessStartTime: legacyregistry.GetProcessStart()}))
	slis.SLIMetrics{}.Install(mux)
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, r *http.Request) {
		_ = slis.ObserveHealthcheck(r.Context(), "ping", "healthz", slis.Success) // It never fails.
		writeText(w, "ok")
	})
	mux.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set(otherproxy.LockHeader, "1")
		writeText(w, string(s.Config.Mode))
	})

	configz.Delete(v1alpha1.GroupName)
	published, err := configz.New(v1alpha1.GroupName)
	if err != nil {
		return nil, err
	}
	if err := published.Set(s.Config); err != nil {
		return nil, err
	}
	configz.InstallHandler(mux)

	if s.Gates.Enabled(zpages.ComponentStatusz) {
		mux.HandleFunc("/statusz", d.statusz)
	}
	if s.Gates.Enabled(zpages.ComponentFlagz) {
		page := "sluice flagz\n\n" + describeFlags(d.Flags)
		mux.HandleFunc("/flagz", func(w http.ResponseWriter, _ *http.Request) { writeText(w, page) })
	}
	if s.Config.EnableProfiling {
		installProfiling(mux)
	}
	return mux, nil
}

func registerBuildInfo(registry metrics.KubeRegistry, version string) {
	info := metrics.NewGaugeVec(&metrics.GaugeOpts{
		Name:           "sluice_build_info",
		Help:           "Always 1; the labels describe the running binary.",
		StabilityLevel: metrics.ALPHA,
	}, []string{"version", "go_version"})
	registry.MustRegister(info)
	info.WithLabelValues(version, runtime.Version()).Set(1)
}

func writeText(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = io.WriteString(w, text) // It fails only if the client has left.
}

func (d *Daemon) statusz(w http.ResponseWriter, _ *http.Request) {
	started := legacyregistry.GetProcessStart()
	writeText(w, fmt.Sprintf("sluice statusz\n\nStarted: %s\nUp: %s\nGo version: %s\nBinary version: %s\n",
		started.Format(time.UnixDate), time.Since(started).Round(time.Second), runtime.Version(), d.Version))
}

func describeFlags(flags *pflag.FlagSet) string {
	var text strings.Builder
	flags.VisitAll(func(f *pflag.Flag) { fmt.Fprintf(&text, "%s=%s\n", f.Name, f.Value) })
	return text.String()
}

func installProfiling(mux *http.ServeMux) {
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	mux.HandleFunc("PUT /debug/flags/v", setVerbosity)
}

func setVerbosity(w http.ResponseWriter, r *http.Request) {
	level, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 32))
	var answer string
	if err == nil {
		answer, err = logs.GlogSetter(strings.TrimSpace(string(level)))
	}
	if err != nil {
		http.Error(w, "the body must be a log level, such as 4: "+err.Error(), http.StatusBadRequest)
		return
	}
	writeText(w, answer+"\n")
}
