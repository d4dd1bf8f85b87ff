package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// The rules stand in for a network policy, which lets a node reach its own pods, and no others.
func TestADeniedClientTakesNoEndpointFromOthers(t *testing.T) {
	t.Parallel()
	for name, verdict := range map[string]string{"drop": "drop", "reset": "meta l4proto tcp reject with tcp reset"} {
		t.Run(name, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				web := w.service("web", ready(w.a1, w.b1, w.b2), asNodePort)
				tcp := clusterIP(web).over(lab.TCP)
				w.start()
				w.expect(w.client, tcp, servedBy(w.a1, w.b1, w.b2)) // It was not always denied.
				w.must(w.a1.Filter(sources(verdict, w.client.IPs)...))
				w.must(w.b1.Filter(sources(verdict, w.client.IPs, w.a.IPs)...))
				w.must(w.b2.Filter(sources(verdict, w.client.IPs, w.a.IPs)...))

				// No other client shows that the pods are well. Masqueraded ones get to the local pod, and to no other.
				w.newVisitors(2*time.Second).connect(w.client, clusterIP(web)).
					connect(w.outside, nodePort(w.a, web).over(lab.TCP))
				w.awaitInquiries()
				w.expect(w.a2.Namespace, clusterIP(web), servedBy(w.a1, w.b1, w.b2))
				w.expectSeries(ejections, 0)
			})
		})
	}
}

func TestAPodThatDeniesTheProbesIsStillEjectedAndReturns(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.b1, w.b2))).over(lab.TCP)
		policy := sources("drop", w.a.IPs)
		w.must(w.b1.Filter(policy...))
		w.must(w.b2.Filter(policy...))
		w.start()
		traffic := w.newVisitors(patience).connect(w.client, web)
		traffic.await(40)

		w.must(w.b1.Filter(lab.Silence))
		w.awaitEjected("web", "dead-address", w.b1)
		w.revive(w.b1, policy...)
		w.awaitLog(`(?s)(An ejection has ended.*answers clients.*){2}`)
		w.await(w.client, web, servedBy(w.b1, w.b2))
		traffic.expectServed(time.Time{})
	})
}

func TestUDPThatGetsNoAnswerEjectsNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		logs := clusterIP(w.service("logs", ready(w.a1, w.b1), toOtherPort)).over(lab.UDP)
		game := clusterIP(w.service("game", ready(w.a1, w.b1))).over(lab.UDP)
		swallow := fmt.Sprint("udp dport ", otherPort, " drop")
		w.must(w.b1.Filter(swallow))
		w.start()

		// Even beside a sibling that answers.
		traffic := w.newVisitors(100*time.Millisecond).connect(w.client, logs)
		w.awaitChecks(3)
		w.expectSeries(failoverProbes, 0)

		// A server may answer at first, and then only listen.
		w.expect(w.client, game, servedBy(w.a1, w.b1))
		w.must(w.b1.Filter("meta l4proto udp drop"))
		traffic.connect(w.client, game)
		w.awaitInquiries()
		w.expectSeries(ejections, 0)

		// And a policy may admit nothing but its UDP port.
		w.must(w.a1.Filter("meta l4proto tcp drop"))
		w.must(w.b1.Filter("meta l4proto { tcp, udp } drop"))
		w.awaitInquiries()
		w.expectSeries(ejections, 0)
	})
}

// A pod answers its own connects with resets and ICMP errors, in the endpoint's name.
func TestForgedPacketsEjectNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.b1, w.b2)))
		w.start()
		w.expect(w.client, web, servedBy(w.b1, w.b2))

		// To node a, an answer that node b makes up looks the same, and is easier to aim.
		w.must(w.b.Filter(slices.Concat(
			sources("ip daddr "+w.b1.IPs[lab.IPv4].String()+" meta l4proto tcp reject with tcp reset",
				w.client.IPs)[:1],
			sources("reject with icmpx type host-unreachable", w.client.IPs))...))
		w.newVisitors(time.Second).connect(w.client, web)
		w.awaitInquiries()
		w.expectSeries(ejections, 0)
		w.expect(w.a2.Namespace, web, servedBy(w.b1, w.b2))
	})
}

func TestAnOverloadedServiceKeepsHalfOfItsEndpoints(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.a2, w.b1, w.b2))).over(lab.TCP)
		w.start()
		w.newVisitors(2*time.Second).connect(w.client, web)
		for _, pod := range []*lab.Pod{w.a2, w.b1, w.b2} { // As with a full accept queue.
			w.must(pod.Filter("tcp dport 8080 tcp flags syn drop"))
		}
		w.awaitReport("three silent pods in each family, of which one stays in use", func(s reported) bool {
			kept := 0
			for _, e := range s.Ejected {
				if e.Cause != "silent-port" {
					return false
				} else if e.InUse {
					kept++
				}
			}
			return len(s.Ejected) == 6 && kept == 2
		})
		// On iptables they are uneven between the deletion of an endpoint's rule and the next rewrite.
		w.eventually(func() error { return w.checkEvenShares(web, 2) })
	})
}

func TestANodeWithoutItsUplinkEjectsNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.b1, w.b2), asDNS))
		w.start()
		w.newVisitors(2*time.Second).connect(w.client, web).await(40)

		w.must(w.a.Filter(`iifname "eth0" drop`))
		w.awaitInquiries()
		w.expectSeries(ejections, 0)
	})
}

func TestAPathSlowerThanASecondStillConnects(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		far := clusterIP(w.service("far", ready(w.b1, w.b2))).over(lab.TCP)
		mixed := clusterIP(w.service("mixed", ready(w.a1, w.b1), toOtherPort)).over(lab.TCP)
		w.must(w.b.DelayPods(1500 * time.Millisecond))
		w.start()

		traffic := w.newVisitors(patience).connect(w.client, far)
		traffic.await(40)
		w.expectSeries(ejections, 0)
		traffic.connect(w.client, mixed).await(200)
		traffic.expectServed(time.Time{})
		if !slices.ContainsFunc(traffic.visits, func(v visit) bool { return v.Slowed }) {
			w.Error("no SYN was repeated, so the path is not slow")
		}
	})
}

func TestALocalPolicyGainsNoEndpointByFailover(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		members := append(ready(w.a1, w.b1, w.b2), as(w.a2, terminating))
		local := clusterIP(w.service("local", members, internalLocal)).over(lab.TCP)
		w.start()
		w.must(w.a1.Filter(lab.Refusal))

		traffic := w.newVisitors(patience).connect(w.client, local)
		w.awaitSeries(ejections, 2)
		w.settle()
		traffic.await(40)
		for _, visit := range traffic.end() {
			if visit.Outcome != lab.Refused || visit.Slowed {
				w.Fatalf("%s: %s, want it refused at once by the only ready pod here", visit.what, visit.Result)
			}
		}
	})
}
