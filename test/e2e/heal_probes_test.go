package e2e

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice/sluice/test/lab"
)

// probing returns the flags that probe the Service "web" often.
func (w *world) probing(more ...string) []string {
	return append([]string{"--probe-services=" + w.namespace + "/web", "--probe-interval=200ms"}, more...)
}

// failProbes adds ("-A") or deletes ("-D") a rule that refuses the node's own
// connections to a pod. Other clients still reach it, and so show whether it is in use.
func (w *world) failProbes(action string, pod *lab.Pod) {
	w.Helper()
	for family, ip := range pod.IPs {
		w.command(family, "%s OUTPUT -d %s -p tcp -j REJECT --reject-with tcp-reset", action, ip)
	}
}

// vanished is a ready endpoint at an address that nobody has.
func vanished(number int) member {
	ips := lab.ParseIPs(fmt.Sprint("10.244.9.", number), fmt.Sprint("fd00:10:244:9::", number))
	return func(family lab.Family) discoveryv1.Endpoint {
		return discoveryv1.Endpoint{Addresses: []string{ips[family].String()}}
	}
}

func TestSixDeadAPIServersOfNineAreEjected(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		api := lab.Service("default", "kubernetes", corev1.ServiceTypeClusterIP, lab.TCP)
		api.Spec.ClusterIP, api.Spec.ClusterIPs = "10.96.0.1", []string{"10.96.0.1", "fd00:10:96::1"}
		affinity(3600)(api)
		w.servers[w.a2].Close()
		nine := append(ready(w.a1, w.b1, w.b2, w.a2), vanished(1), vanished(2), vanished(3), vanished(4), vanished(5))
		path := filepath.Join(w.TempDir(), "api.yaml")
		w.save(path, w.documents(w.a.Object(), api, sliceOf(api, lab.IPv4, nine...), sliceOf(api, lab.IPv6, nine...)))
		options := w.options("--manifests=" + path)
		options.Kubeconfig, options.Env = "", []string{"SLUICE_PROBE_ENDPOINTS=false"}
		w.startOn(w.a, options)

		crowd := w.newCrowd(clusterIP(api))
		var pinned lab.Tally
		for _, request := range crowd.requests {
			request.Timeout = 10 * time.Millisecond
			pinned.Add(w.outside.Ask(request))
		}
		if pinned.Outcomes[lab.Lost] == 0 {
			w.Fatalf("no client is pinned to a dead endpoint: %v", pinned.Outcomes)
		}
		w.expectSeries("sluice_probed_endpoints", 0)

		// With this interval, only the probes at first sight can find them.
		options.Env = []string{"SLUICE_PROBE_INTERVAL=1h"}
		w.startOn(w.a, options)
		w.awaitSeries("sluice_ejected_endpoints", 12)
		w.awaitNoRules(`destination \[?(10\.244\.9\.|fd00:10:244:9:|10\.244\.0\.3:|fd00:10:244::3\])`)
		for _, request := range crowd.requests { // That pattern sees only iptables' rules.
			request.Timeout = 100 * time.Millisecond
			w.eventually(func() error { return w.outside.Ask(request).Err })
		}
		crowd.expectStillAt(crowd.visit())
	})
}

func TestAnEndpointIsEjectedAndReturns(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1))).over(lab.TCP)
		unlisted := clusterIP(w.service("unlisted", ready(w.a1, w.b1))).over(lab.TCP)
		w.start(w.probing()...)

		w.failProbes("-A", w.b1)
		w.await(w.client, web, servedBy(w.a1))
		w.expect(w.client, unlisted, servedBy(w.a1, w.b1))
		w.awaitLog(`Ejected an endpoint.*/web.*` + w.b1.IPs[lab.IPv4].String())
		w.expectSeries("sluice_ejections_total", 2)
		w.expectLeftOut(w.client, web, w.b1, "ejected")
		w.awaitReport("b1 as ejected from web in both families", func(s reported) bool {
			return len(s.Ejected) == 2 && s.Ejected[0].Service == w.namespace+"/web" &&
				s.Ejected[0].Endpoint == w.b1.IPs.Port(lab.IPv4, lab.TargetPort)
		})

		w.failProbes("-A", w.a1) // With none left, the API's list is used.
		w.awaitSeries("sluice_ejected_endpoints", 4)
		w.await(w.client, web, servedBy(w.a1, w.b1))

		w.failProbes("-D", w.b1)
		w.await(w.client, web, servedBy(w.b1))
		w.failProbes("-D", w.a1)
		w.await(w.client, web, servedBy(w.a1, w.b1))
		w.awaitLog("An ejected endpoint answers again")
	})
}

func TestWithProbesOffADeadEndpointStaysIn(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1))).over(lab.TCP)
		w.failProbes("-A", w.b1)
		w.start(w.probing("--probe-endpoints=false")...)

		w.awaitChecks(2) // Ten intervals.
		w.expect(w.client, web, servedBy(w.a1, w.b1))
		w.expectSeries("sluice_probed_endpoints", 0)
		w.expectSeries("sluice_ejections_total", 0)
	})
}

func TestAnEjectedEndpointStaysOutAfterARestart(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1))).over(lab.TCP)
		w.servers[w.b1].Close()
		w.start(w.probing()...)
		w.await(w.client, web, servedBy(w.a1))

		load := w.newLoad()
		load.connect(w.client, web)
		w.start(w.probing("--probe-interval=2s")...)
		load.expectOnly(lab.Served)
		w.expect(w.client, web, servedBy(w.a1))

		_, err := w.b1.Serve(lab.TargetPort)
		w.must(err)
		w.await(w.client, web, servedBy(w.a1, w.b1))
	})
}

func TestALocalErrorEjectsNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start(w.probing("-v=2")...)

		w.must(w.a.Sysctl("net/ipv4/ip_local_reserved_ports=1-65535"))
		w.awaitLog(`(?s)(Cannot probe an endpoint.*){12}`)
		w.must(w.a.Sysctl("net/ipv4/ip_local_reserved_ports=\n"))

		w.expectSeries("sluice_ejections_total", 0)
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
	})
}

func TestTheNumberProbedIsCapped(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		pods := []*lab.Pod{w.a1, w.a2, w.b1}
		web := clusterIP(w.service("web", ready(pods...))).over(lab.TCP)
		for _, pod := range pods {
			w.failProbes("-A", pod)
		}
		w.start(w.probing("--probe-limit=4")...)

		w.awaitSeries("sluice_ejected_endpoints", 4)
		w.settle()
		for _, family := range lab.Families {
			got := tally(burst(w.client, web.only(family), 50))
			if len(got.Backends) != 1 || got.Only(lab.Served) != nil {
				w.Errorf("%s: got %v from %v, want all served by the pod that is not probed", family, got.Outcomes,
					got.Backends)
			}
		}
		w.expectSeries("sluice_probed_endpoints", 4)
		w.awaitLog("Too many endpoints to probe")
	})
}

// What a server never accepts, it cannot log as a failed TLS handshake.
func TestAServerNeverAcceptsAProbe(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.service("web", ready(w.b1), singleStack(lab.IPv4))
		w.servers[w.b1].Close()
		var listener net.Listener
		w.must(w.b1.Do(func() (err error) {
			listener, err = net.Listen("tcp4", fmt.Sprint(":", lab.TargetPort))
			return err
		}))
		defer listener.Close()
		var accepted atomic.Int32
		w.inBackground(func() {
			if conn, err := listener.Accept(); err == nil {
				accepted.Add(1)
				_ = conn.Close() // Nothing was written.
			}
		})
		w.command(lab.IPv4, "-t raw -A PREROUTING -p tcp --sport %d --tcp-flags SYN,ACK SYN,ACK", lab.TargetPort)
		w.start(w.probing()...)

		var probes int32
		w.eventually(func() error {
			_, counters, _ := strings.Cut(w.command(lab.IPv4, "-t raw -v -S PREROUTING 1"), " -c ")
			if _, err := fmt.Sscan(counters, &probes); err != nil || probes < 12 {
				return fmt.Errorf("the answers to probes were counted as %q", counters)
			}
			return nil
		})
		w.expectSeries("sluice_ejections_total", 0)
		// One gets through if the proxy is not scheduled for 200 ms in its midst.
		if got := accepted.Load(); got > probes/3 {
			w.Errorf("the server accepted %d of %d probes", got, probes)
		}
	})
}
