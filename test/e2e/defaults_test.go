package e2e

import (
	"fmt"
	"net/http"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

func TestPrimaryNeverMeansEveryAddress(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asLoadBalancer, externalLocal)
		onEth0, onBridge := nodePort(w.a, web), at(w.a.Gateway, web.Spec.Ports[0].NodePort)
		list := func(ips ...string) {
			w.updateNode(func(n *corev1.Node) {
				n.Status.Addresses = nil
				for _, ip := range ips {
					n.Status.Addresses = append(n.Status.Addresses,
						corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: ip})
				}
			})
		}
		list()
		w.start("--nodeport-addresses=primary")
		w.expect(w.client, onEth0, closedPort)
		w.expect(w.client, at(w.a.IPs, web.Spec.HealthCheckNodePort).over(lab.TCP), closedPort)

		list(w.a.IPs[lab.IPv4].String())
		w.await(w.outside, onEth0.only(lab.IPv4), servedBy(w.a1))
		w.expect(w.outside, onEth0.only(lab.IPv6), closedPort)

		list(w.a.IPs[lab.IPv6].String())
		w.await(w.outside, onEth0.only(lab.IPv6), servedBy(w.a1))
		w.settle()
		w.expect(w.outside, onEth0, servedBy(w.a1))
		w.expect(w.client, onBridge, closedPort)
		w.expect(w.client, at(w.a.Gateway, web.Spec.HealthCheckNodePort).over(lab.TCP), closedPort)
		w.awaitStatus(fmt.Sprint("http://", w.a.IPs.Port(lab.IPv4, web.Spec.HealthCheckNodePort)), http.StatusOK)
	})
}

func TestCleanupKeepsLoopbackGuarded(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		request := w.exposeLoopback()

		w.must(w.start().Stop())
		for range 2 {
			_, err := w.a.Run(w.binary, "--cleanup")
			w.must(err)
		}
		w.expectRulesIn()
		if result := w.outside.Ask(request); result.Outcome != lab.Lost {
			w.Errorf("the node's loopback was %s, want the request dropped", result)
		}
		w.command(lab.IPv4, "-t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to-destination %s", request.To)
		if result := w.outside.Ask(lab.Request{To: w.a.IPs.Port(lab.IPv4, 81)}); result.Outcome != lab.Served {
			w.Errorf("another program's DNAT to loopback was %s", result)
		}
	})
}

func TestALocalPolicyWhenProbesFail(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.a2, w.b1), asLoadBalancer, externalLocal, internalLocal,
			func(s *corev1.Service) {
				s.Spec.Ports = s.Spec.Ports[:1]
			})
		healthCheck := fmt.Sprint("http://", w.a.IPs.Port(lab.IPv4, web.Spec.HealthCheckNodePort))
		w.start(w.probing()...)
		w.awaitStatus(healthCheck, http.StatusOK)

		w.failProbes("-A", w.a1)
		w.failProbes("-A", w.a2)
		w.awaitStatus(healthCheck, http.StatusServiceUnavailable) // Another node can do better.

		w.failProbes("-A", w.b1)
		w.awaitSeries("sluice_ejected_endpoints", 6)
		w.awaitStatus(healthCheck, http.StatusOK)
		w.settle()
		w.expect(w.outside, nodePort(w.a, web).over(lab.TCP), servedBy(w.a1, w.a2))
		w.expect(w.client, clusterIP(web).over(lab.TCP), servedBy(w.a1, w.a2))
	})
}

func TestAFirewallOnTheMetricsPortIsNoProxy(t *testing.T) {
	t.Parallel()
	for evidence, launcher := range map[string][]string{"pid": nil, "/proxyMode": inOwnPod} {
		inWorld(t, evidence, func(w *world) {
			drop := func() { w.command(lab.IPv4, "-t raw -A PREROUTING -p tcp --dport 10249 -j DROP") }
			w.service("web", ready(w.b1))
			w.startOn(w.a, w.optionsFor(setup{false, string(lab.Legacy)}, lab.NFT))
			if launcher == nil {
				drop()
			}
			options := w.options()
			options.Launcher = launcher
			upstream := w.launchBeside(options)
			w.awaitOtherProxy(evidence, true)
			if launcher != nil {
				drop()
				since := time.Now()
				w.awaitFullReport("a wait for the silent proxy that still runs", func(s report.Status) bool {
					return s.Time.Sub(since).Seconds() > 3 && s.OtherProxy != nil && !s.Synced
				})
			}

			w.must(upstream.Stop())
			w.awaitFullReport("a finished takeover", func(s report.Status) bool {
				return s.Synced && s.OtherProxy == nil
			})
		})
	}
}

// ip runs that command on node a.
func (w *world) ip(args ...string) {
	w.Helper()
	_, err := w.a.Run("ip", args...)
	w.must(err)
}

func TestUDPFlowsToAddressesThatComeAndGo(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1), asNodePort)
		port := web.Spec.Ports[0].NodePort
		floating := func(action string) {
			for _, ip := range externalIPs.Strings() {
				w.ip("address", action, ip, "dev", "eth0")
			}
		}
		floating("add")
		w.start()
		w.openSockets(w.client, at(externalIPs, port).over(lab.UDP)).awaitPod(w.a1)

		// The proxy is stopped, so that it never sees a list without the address.
		w.proxies[w.a].Signal(syscall.SIGSTOP)
		floating("del")
		flows := w.openSockets(w.client, at(externalIPs, port).over(lab.UDP))
		flows.awaitAll(lab.Lost)
		floating("add")
		w.proxies[w.a].Signal(syscall.SIGCONT)
		flows.awaitPod(w.a1)
		floating("del") // IPv6 would masquerade to it, and no other node has a route there.

		routed := w.openSockets(w.client, at(balancerIPs, port).over(lab.UDP))
		routed.awaitAll(lab.Lost)
		for _, ip := range balancerIPs.Strings() {
			w.ip("route", "add", "local", ip, "dev", "lo")
		}
		routed.awaitPod(w.a1)
		w.setEndpoints(web, w.b1.Endpoint)
		routed.awaitPod(w.b1)
	})
}
