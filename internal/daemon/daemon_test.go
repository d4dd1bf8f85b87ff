package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/test/lab"
)

const (
	patience     = time.Minute
	healthURL    = "http://127.0.0.1:10256"
	metricsURL   = "http://127.0.0.1:10249"
	emptyConfig  = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"
	nodeManifest = "{apiVersion: v1, kind: Node, metadata: {name: n1}}"
)

func TestMain(m *testing.M) {
	lab.Enter()
	os.Exit(m.Run())
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	return path
}

func manifests(t *testing.T) string {
	return "--manifests=" + write(t, filepath.Join(t.TempDir(), "node.yaml"), nodeManifest)
}

// newDaemon writes its sysctls to an empty folder: some of them are global.
func newDaemon(t *testing.T, args ...string) *Daemon {
	options, flags := config.NewOptions(), pflag.NewFlagSet("", pflag.ContinueOnError)
	options.AddFlags(flags)
	must(t, flags.Parse(append([]string{"--hostname-override=n1"}, args...)))
	settings, err := options.Load()
	must(t, err)
	return &Daemon{
		Settings: settings, ConfigFile: options.ConfigFile, Flags: flags, Version: "v9.9.9",
		Kernel: sysctl.Root(t.TempDir()),
	}
}

// start runs d until the test ends, and expects a clean stop.
func start(t *testing.T, d *Daemon) {
	done := make(chan error)
	go func() { done <- d.Run(t.Context()) }()
	t.Cleanup(func() { must(t, <-done) })
}

func expectFailure(t *testing.T, d *Daemon, want string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := d.Run(ctx); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("Run = %v, want an error with %q", err, want)
	}
}

func ask(method, url, body string, code int, parts ...string) error {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Close = true
	response, err := (&http.Client{Timeout: patience}).Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	for _, part := range parts {
		if !strings.Contains(string(text), part) {
			err = errors.Join(err, fmt.Errorf("%s lacks %q", url, part))
		}
	}
	if response.StatusCode != code {
		err = errors.Join(err, fmt.Errorf("%s = %d %s, want %d", url, response.StatusCode, text, code))
	}
	return err
}

func await(t *testing.T, url string, code int, parts ...string) {
	t.Helper()
	must(t, lab.Eventually(t.Context(), patience, func() error { return ask(http.MethodGet, url, "", code, parts...) }))
}

func TestDefaultEndpoints(t *testing.T) {
	start(t, newDaemon(t, manifests(t)))
	await(t, healthURL+"/readyz", 200)
	await(t, healthURL+"/healthz", 200, `"nodeEligible":true`, `"IPv4"`)
	await(t, metricsURL+"/healthz", 200, "ok")
	await(t, metricsURL+"/proxyMode", 200, "iptables")
	await(t, metricsURL+"/configz", 200, `{"kubeproxy.config.k8s.io":{`, `"hostnameOverride":"n1"`)
	await(t, metricsURL+"/metrics/slis", 200, `kubernetes_healthcheck{name="ping",type="healthz"} 1`)
	await(t, metricsURL+"/metrics", 200, "go_goroutines", "process_resident_memory_bytes", `version="v9.9.9"`,
		`kubeproxy_proxy_healthz_total{code="200"}`, "kubeproxy_sync_proxy_rules_duration_seconds_bucket")
	await(t, metricsURL+"/statusz", 200, "Binary version: v9.9.9")
	await(t, metricsURL+"/flagz", 200, "\nprofiling=false\n")
	for _, path := range []string{"/debug/pprof/", "/debug/flags/v"} {
		await(t, metricsURL+path, 404)
	}
}

func TestOptionalEndpoints(t *testing.T) {
	start(t, newDaemon(t, manifests(t), "--profiling", "--feature-gates=ComponentStatusz=false,ComponentFlagz=false"))
	await(t, metricsURL+"/statusz", 404)
	await(t, metricsURL+"/flagz", 404)
	await(t, metricsURL+"/debug/pprof/goroutine?debug=1", 200, "goroutine profile")
	must(t, ask(http.MethodPut, metricsURL+"/debug/flags/v", "0\n", 200, "verbosity to 0"))
	must(t, ask(http.MethodPut, metricsURL+"/debug/flags/v", "loud", 400))
}

func TestBusyAddressAndUnusableSocketAreNotFatal(t *testing.T) {
	rival, err := net.Listen("tcp", "127.0.0.1:10249")
	must(t, err)
	start(t, newDaemon(t, manifests(t), "--admin-socket=/dev/null/admin.sock"))
	await(t, healthURL+"/readyz", 200)
	must(t, rival.Close())
	await(t, metricsURL+"/proxyMode", 200)
}

func TestMissingManifestsAreFatal(t *testing.T) {
	expectFailure(t, newDaemon(t, "--manifests=/absent"), "/absent")
}

func TestSysctls(t *testing.T) {
	const established = "net/netfilter/nf_conntrack_tcp_timeout_established"
	for _, c := range []struct {
		flag          string
		routeLocalnet int
	}{{"--nodeport-addresses=", 1}, {"--nodeport-addresses=primary", 0}} {
		d := newDaemon(t, c.flag)
		for _, name := range []string{established, sysctl.RouteLocalnet} {
			write(t, filepath.Join(string(d.Kernel), "proc/sys", name), "0")
		}
		d.InitOnly(t.Context())
		timeout, _ := d.Kernel.Get(established)
		localnet, _ := d.Kernel.Get(sysctl.RouteLocalnet)
		if timeout != 86400 || localnet != c.routeLocalnet {
			t.Errorf("%s: timeout %d, route_localnet %d; want 86400 and %d", c.flag, timeout, localnet, c.routeLocalnet)
		}
	}
}

func TestConfigFileChanges(t *testing.T) {
	t.Run("a write ends the daemon", func(t *testing.T) {
		path := write(t, filepath.Join(t.TempDir(), "config"), emptyConfig)
		go func() {
			_ = lab.Eventually(t.Context(), patience, func() error {
				return ask(http.MethodGet, healthURL+"/readyz", "", 200)
			})
			_ = os.WriteFile(path, []byte(emptyConfig), 0o644) // Otherwise the expectation fails.
		}()
		expectFailure(t, newDaemon(t, manifests(t), "--config="+path), "changed")
	})
	t.Run("a ConfigMap update does not", func(t *testing.T) {
		t.Chdir(t.TempDir())
		write(t, "old/config", emptyConfig)
		write(t, "new/config", emptyConfig)
		must(t, os.Symlink("old", "..data"), os.Symlink("..data/config", "config"))
		watch, err := watchConfigFile("config")
		must(t, err, os.Symlink("new", "..tmp"), os.Rename("..tmp", "..data"), os.RemoveAll("old"))
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		must(t, watch(ctx))
	})
}
