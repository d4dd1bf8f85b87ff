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
	"sync/atomic"
	"testing"
	"time"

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
	server := &http.Server{ReadHeaderTimeout: patience, Handler: http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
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
		w.awaitLog(`An API request failed; the rules stay.*resource="endpointslices"`)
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

func TestAHalfOpenConnectionIsReplaced(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		options := w.options()
		options.Env = []string{"HTTP2_READ_IDLE_TIMEOUT_SECONDS=1", "HTTP2_PING_TIMEOUT_SECONDS=3"} // In place of 30 and 15.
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
