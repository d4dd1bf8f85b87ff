package e2e

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/sluice/sluice/test/lab"
)

// frontAPI returns a kubeconfig for a server that passes on to the world's view
// every request for which answer returns false.
func (w *world) frontAPI(answer func(http.ResponseWriter, *http.Request) bool) string {
	w.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", w.view.Kubeconfig)
	w.must(err)
	config.Proxy = http.ProxyURL(nil)
	view, err := url.Parse(config.Host)
	w.must(err)
	forward := httputil.NewSingleHostReverseProxy(view)
	forward.ErrorLog = log.New(io.Discard, "", 0) // Watches are cut on purpose.
	forward.Transport, err = rest.TransportFor(config)
	w.must(err)

	listener, err := net.Listen("tcp", lab.APIAddress.String()+":0")
	w.must(err)
	server := &http.Server{ReadHeaderTimeout: patience,
		Handler: http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			if !answer(out, r) {
				forward.ServeHTTP(out, r)
			}
		})}
	go func() { _ = server.Serve(listener) }() // It ends with Close.
	w.Cleanup(func() { _ = server.Close() })

	kubeconfig := filepath.Join(w.TempDir(), "kubeconfig")
	w.must(clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"front": {Server: "http://" + listener.Addr().String()}},
		Contexts:       map[string]*clientcmdapi.Context{"front": {Cluster: "front"}},
		CurrentContext: "front",
	}, kubeconfig))
	return kubeconfig
}

func TestAnAPIOutageChangesNeitherRulesNorHealth(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		w.start(oftenCompare)
		rules := w.tables(ownedTables...)
		load := w.newLoad()
		load.connect(w.outside, nodePort(w.a, web))

		w.view.Cut()
		w.awaitLog("the rules stay as they are until the API server answers")
		w.setEndpoints(web, w.a2.Endpoint)
		w.awaitSeriesAbove("sluice_api_last_contact_age_seconds", 3) // A change may wait for 2 s.
		w.must(w.a.ExpectStatus(lab.HealthURL+"/healthz", http.StatusOK))
		w.expectHealthCheck(web, http.StatusOK, 1)
		load.expectOnly(lab.Served)

		w.flushTables("nat") // A repair needs no API server.
		w.awaitTables(rules, ownedTables...)

		w.view.Resume() // It answers the old watches with 410.
		w.await(w.outside, nodePort(w.a, web), servedBy(w.a2))
		w.awaitSeriesAbove("sluice_api_lists_total resource=endpointslices", 1)
		w.awaitLog("The API server answers again")
	})
}

// quickPings find a dead connection in 4 s, in place of 45.
var quickPings = []string{"HTTP2_READ_IDLE_TIMEOUT_SECONDS=1", "HTTP2_PING_TIMEOUT_SECONDS=3"}

// awaitCommand runs sluice on node a until it exits with a status and prints a phrase.
func (w *world) awaitCommand(status int, phrase string, args ...string) {
	w.Helper()
	w.eventually(func() error {
		cmd := w.a.Command(w.binary, args...)
		process, err := w.a.Start(cmd, w.a.Dir)
		w.must(err)
		got, err := process.Wait(patience)
		if out := process.Log(); err == nil && (got != status || !strings.Contains(out, phrase)) {
			return fmt.Errorf("sluice %s exits with %d and prints\n%swant %d and %q", args, got, out, status, phrase)
		}
		return err
	})
}

func TestAnAPIServerWhosePacketsAreDroppedIsSeen(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		options := w.options()
		options.Env = quickPings
		proxy := w.startOn(w.a, options)
		w.awaitLog(`"Reading Services from the API server" server="https://` + lab.APIAddress.String())
		w.settle()

		w.command(lab.IPv4, "-t raw -A PREROUTING -i api0 -j DROP")
		w.awaitCommand(0, w.a.Name+": stale since ", "status")
		w.awaitCommand(0, "Note: stale since ", "explain", w.namespace+"/web")
		w.setEndpoints(web, w.b1.Endpoint)
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
		lines := regexp.MustCompile(`.*the rules stay as they are.*`).FindAllString(proxy.Log(), -1)
		if len(lines) != 1 || len(lines[0]) > 250 || !strings.Contains(lines[0], `] "client connection lost;`) {
			w.Errorf("want one short line that starts with the cause, got %q", lines)
		}

		w.command(lab.IPv4, "-t raw -D PREROUTING -i api0 -j DROP")
		w.await(w.client, clusterIP(web), servedBy(w.b1))
		w.awaitCommand(0, w.a.Name+": healthy", "status")
		w.expectSeries("sluice_api_lists_total resource=endpointslices", 1)
	})
}

func TestARestartDuringAnAPIOutage(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start()

		w.view.Cut()
		w.launch(w.a, w.options())
		w.awaitCommand(1, "stale since ", "status")
		w.awaitCommand(3, "stale since ", "explain", w.namespace+"/web")
		for path, status := range map[string]int{"/livez": 200, "/healthz": 503, "/readyz": 503} {
			w.must(w.a.ExpectStatus(lab.HealthURL+path, status))
		}
		w.must(tally(burst(w.client, clusterIP(web), 2)).Only(lab.Served))

		w.view.Resume()
		w.awaitCommand(0, "forwarded", "explain", w.namespace+"/web")
		w.awaitStatus(lab.HealthURL+"/healthz", http.StatusOK)
	})
}

func TestARestartDoesNotGoBackToALaggingCache(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		old, err := w.slices().List(w.Context(), metav1.ListOptions{})
		w.must(err)
		options := w.options()
		options.Kubeconfig = w.frontAPI(func(_ http.ResponseWriter, r *http.Request) bool {
			// This server's cache of slices stopped at that version.
			switch query := r.URL.Query(); {
			case path.Base(r.URL.Path) != "endpointslices":
			case query.Has("watch"):
				<-r.Context().Done()
				return true
			case query.Get("resourceVersion") == "0":
				query.Set("resourceVersion", old.ResourceVersion)
				query.Set("resourceVersionMatch", string(metav1.ResourceVersionMatchExact))
				r.URL.RawQuery = query.Encode()
			}
			return false
		})
		w.setEndpoints(web, w.b1.Endpoint)

		w.startOn(w.a, options) // A node without rules has nothing to lose, and spares etcd.
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		w.startOn(w.a, options)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func TestAHalfOpenConnectionIsReplaced(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		options := w.options()
		options.Env = quickPings
		w.startOn(w.a, options)
		w.settle()

		// As when a load balancer forgets a connection: new ones work.
		connections, err := w.a.Run("ss", "-Htn", "state", "established", "dst", lab.APIAddress.String())
		w.must(err)
		ports := regexp.MustCompile(`:(\d+) +198\.18\.`).FindAllStringSubmatch(connections, -1)
		if len(ports) == 0 {
			w.Fatalf("no connection to the API server in %q", connections)
		}
		for _, port := range ports {
			w.command(lab.IPv4, "-t raw -A PREROUTING -i api0 -p tcp --dport %s -j DROP", port[1])
		}
		w.setEndpoints(web, w.b1.Endpoint)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func TestAThrottlingAPIServerIsGivenTime(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		const retryAfter = 2 * time.Second
		var throttling atomic.Bool
		asked := make(chan time.Time, 1000)
		options := w.options()
		options.Kubeconfig = w.frontAPI(func(out http.ResponseWriter, r *http.Request) bool {
			if !throttling.Load() {
				return false
			}
			if path.Base(r.URL.Path) == "endpointslices" {
				asked <- time.Now()
			}
			out.Header().Set("Retry-After", fmt.Sprint(retryAfter.Seconds()))
			out.WriteHeader(http.StatusTooManyRequests)
			return true
		})
		web := w.service("web", ready(w.a1))
		w.startOn(w.a, options)

		throttling.Store(true)
		w.view.Cut()
		w.awaitSeriesAbove("sluice_api_errors_total resource=endpointslices cause=throttled", 1)
		w.setEndpoints(web, w.b1.Endpoint)
		if first, second := <-asked, <-asked; second.Sub(first) < retryAfter {
			w.Errorf("it asked again after %v, want at least %v", second.Sub(first), retryAfter)
		}
		w.expect(w.client, clusterIP(web), servedBy(w.a1))

		w.view.Resume()
		throttling.Store(false)
		w.await(w.client, clusterIP(web), servedBy(w.b1))
	})
}
