package e2e

import (
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// inOwnPod hides other processes from a proxy, as a pod does.
var inOwnPod = []string{"unshare", "--pid", "--fork", "--kill-child", "--mount-proc"}

// launchBeside starts a proxy on node a, and returns the one that it leaves running.
func (w *world) launchBeside(options lab.ProxyOptions) (earlier *lab.Proxy) {
	w.Helper()
	earlier = w.proxies[w.a]
	delete(w.proxies, w.a)
	w.launch(w.a, options)
	return earlier
}

func (w *world) awaitOtherProxy(evidence string, waiting bool) {
	w.Helper()
	w.awaitLog("Another proxy is at work.*" + evidence)
	w.awaitFullReport("another proxy, known by "+evidence, func(s report.Status) bool {
		return s.OtherProxy != nil && strings.Contains(s.OtherProxy.Evidence, evidence) &&
			s.OtherProxy.Waiting == waiting
	})
}

func TestSluiceWaitsForARunningProxy(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		first    setup
		evidence string
	}{
		"port":          {setup{false, string(lab.Legacy)}, "/proxyMode"},
		"nftables port": {setup{false, inNFTables}, "/proxyMode"},
		"process":       {setup{false, string(lab.Legacy)}, "pid"},
		"surge":         {setup{true, string(lab.Legacy)}, "socket"},
	} {
		inWorld(t, name, func(w *world) {
			web := w.service("web", ready(w.a1, w.b1), asNodePort)
			first, second := w.optionsFor(c.first, lab.NFT), w.options("--iptables-sync-period=1s")
			first.Env = []string{"SLUICE_ADMIN_SOCKET=" + filepath.Join(w.a.Dir, "first.sock")}
			if name == "process" {
				first.Flags = append(first.Flags, "--metrics-bind-address=127.0.0.1:10000")
				w.launch(w.a, first)
				w.settle()
			} else {
				second.Launcher = inOwnPod
				w.startOn(w.a, first)
			}
			load := w.newLoad()
			load.connect(w.client, clusterIP(web))
			load.converse(w.outside, nodePort(w.a, web))

			earlier := w.launchBeside(second)
			w.awaitOtherProxy(c.evidence, true)
			w.settle() // By the first proxy, while Sluice sees the same changes.
			w.awaitFullReport("a healthy wait that outlasts two sync periods", func(s report.Status) bool {
				return s.Time.Sub(s.OtherProxy.Since).Seconds() > 2 && s.Healthy && !s.Synced
			})
			w.expectRulesIn(c.first.place)

			w.must(earlier.Stop())
			w.awaitFullReport("a finished takeover", func(s report.Status) bool {
				return s.Synced && s.OtherProxy == nil
			})
			w.awaitStatus(lab.HealthURL+"/readyz", http.StatusOK)
			w.expectRulesIn(string(lab.NFT))
			load.expectOnly(lab.Served)
		})
	}
}

func TestABusyPortIsNoProxy(t *testing.T) {
	t.Parallel()
	for name, handler := range map[string]http.HandlerFunc{
		"other answer": func(w http.ResponseWriter, _ *http.Request) {
			_, _ = w.Write([]byte(`{"lastUpdated": "now", "mode": "iptables"}`))
		},
		"no answer": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		inWorld(t, name, func(w *world) {
			for _, address := range []string{"127.0.0.1:10249", ":10256"} {
				w.must(w.a.Do(func() error {
					listener, err := net.Listen("tcp", address)
					if err == nil {
						server := &http.Server{Handler: handler}
						go func() { _ = server.Serve(listener) }()
						w.Cleanup(func() { server.Close() })
					}
					return err
				}))
			}
			w.service("web", ready(w.b1))
			w.launch(w.a, w.options())
			w.awaitFullReport("rules, and no other proxy", func(s report.Status) bool {
				return s.Synced && s.OtherProxy == nil
			})
		})
	}
}

func TestTheWaitCanBeOverridden(t *testing.T) {
	t.Parallel()
	inWorld(t, "legacy", func(w *world) {
		w.service("web", ready(w.b1))
		w.startOn(w.a, w.optionsFor(setup{false, string(lab.Legacy)}, ""))
		options := w.options()
		options.Env = []string{"SLUICE_WAIT_FOR_OTHER_PROXY=false"}
		upstream := w.launchBeside(options)
		w.awaitOtherProxy("/proxyMode", false)
		w.awaitFullReport("rules", func(s report.Status) bool { return s.Synced })
		w.settle()
		w.expectRulesIn(string(lab.NFT), string(lab.Legacy)) // A running proxy keeps its own.

		w.must(upstream.Stop())
		w.awaitFullReport("nothing left of it", func(s report.Status) bool {
			return s.OtherProxy == nil && len(s.Leftovers) == 0
		})
		w.expectRulesIn(string(lab.NFT))
	})
}

func TestALaterProxyIsNamed(t *testing.T) {
	t.Parallel()
	for evidence, launcher := range map[string][]string{"pid": nil, "rewritten": inOwnPod} {
		for _, place := range []string{string(lab.Legacy), inNFTables} {
			inWorld(t, evidence+"/"+place, func(w *world) {
				w.service("web", ready(w.b1))
				options := w.optionsFor(setup{true, place}, lab.NFT)
				options.Launcher = launcher
				w.startOn(w.a, options)
				_, err := w.a.StartProxy(w.optionsFor(setup{false, place}, lab.NFT))
				w.must(err)
				w.awaitOtherProxy(evidence, false)
			})
		}
	}
}
