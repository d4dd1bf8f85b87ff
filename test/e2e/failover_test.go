package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

func TestADeadEndpointCostsNoConnection(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ fault, cause string }{
		"silent":      {lab.Silence, "dead-address"},
		"refusing":    {lab.Refusal, "refusing-port"},
		"unreachable": {lab.Unreachability, "dead-address"},
	} {
		t.Run(name, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				pods := ready(w.a1, w.b1, w.b2)
				web, other := w.service("web", pods, asNodePort), clusterIP(w.service("other", pods, toOtherPort))
				optedOut := clusterIP(w.service("opted-out", pods, withoutFailover))
				w.start()
				tcp := clusterIP(web).over(lab.TCP)
				traffic := w.newVisitors(patience).connect(w.client, tcp).connect(w.a.Namespace, tcp).
					connect(w.outside, nodePort(w.a, web).over(lab.TCP))
				traffic.await(60)
				w.expectSeries(failoverProbes, 0)

				fault := time.Now()
				w.must(w.b1.Filter(c.fault))
				w.awaitEjected("web", c.cause, w.b1)
				w.await(w.client, tcp, servedBy(w.a1, w.b2))
				w.expectLeftOut(w.client, tcp, w.b1, "ejected")
				commands := [][]string{{"status"}, {"explain", w.namespace + "/web"}, {"top", "--interval=10ms"}}
				for _, command := range commands {
					out, _ := w.a.Run(w.binary, command...) // The exit status is another test's.
					if !strings.Contains(out, "b1 on "+w.b.Name) || !strings.Contains(out, "clients") {
						w.Errorf("%s does not say who is out, and why:\n%s", command[0], out)
					}
				}
				if c.cause == "dead-address" {
					w.awaitEjected("other", c.cause, w.b1)
					w.await(w.client, other, servedBy(w.a1, w.b2))
					w.expect(w.client, clusterIP(web).over(lab.UDP), servedBy(w.a1, w.b2))
					w.expectSeries("sluice_unreachable_endpoints endpoint_node="+w.b.Name, 4)
				} else {
					w.expect(w.client, other, servedBy(w.a1, w.b1, w.b2))
					w.expect(w.client, clusterIP(web).over(lab.UDP), servedBy(w.a1, w.b1, w.b2))
				}
				w.must(w.checkEvenShares(optedOut.over(lab.TCP), 3))

				w.revive(w.b1)
				w.awaitEjected("web", "")
				w.await(w.client, clusterIP(web), servedBy(w.a1, w.b1, w.b2))
				traffic.expectServed(fault)
			})
		})
	}
}

func TestASilentDNSPodLosesItsSockets(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ fault, cause string }{
		"node":    {lab.Silence, "dead-address"},
		"process": {"udp dport 8080 drop", "silent-port"},
		"closed":  {"udp dport 8080 reject", "refusing-port"},
	} {
		t.Run(name, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				dns := w.service("dns", ready(w.b1), asDNS)
				w.start()
				udp := clusterIP(dns).over(lab.UDP)
				var flows []*lab.Flow
				for _, request := range udp.requests() {
					request.Timeout = 100 * time.Millisecond
					flow, _ := w.client.Open(request)
					w.Cleanup(flow.Close)
					w.eventually(func() error { return flow.Ask().Err })
					flows = append(flows, flow)
				}
				w.setEndpoints(dns, ready(w.a1, w.b1)...)
				w.settle()

				w.must(w.b1.Filter(c.fault))
				for _, flow := range flows { // The only traffic there is.
					w.eventually(func() error {
						if got := flow.Ask(); got.Backend != w.a1.Name {
							return fmt.Errorf("the open socket was %s", got)
						}
						return nil
					})
				}
				w.awaitEjected("dns", c.cause, w.b1)
				w.expect(w.client, udp, servedBy(w.a1))

				w.must(w.b1.Filter())
				w.awaitEjected("dns", "")
				w.await(w.client, udp, servedBy(w.a1, w.b1))
			})
		})
	}
}

func TestAnAddressThatFailsScheduledProbesIsOutForUDPToo(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1)))
		w.must(w.b1.Filter(lab.Silence))
		w.start(w.probing()...)

		w.awaitEjected("web", "dead-address", w.b1)
		w.await(w.client, web, servedBy(w.a1))
	})
}

func TestOnlyTheClientsOfADeadEndpointMove(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1, w.b2), affinity(3600)))
		w.start()
		crowd := w.newCrowd(web)
		before := crowd.visit()

		w.must(w.b1.Filter(lab.Silence))
		for i, request := range crowd.requests {
			got := refusalOf(w.outside, request)
			if got.Outcome != lab.Served || before[i] != w.b1.Name && got.Backend != before[i] {
				w.Errorf("%s was at %s, and is now %s", request.From, before[i], got)
			}
		}
	})
}

// A refusal is held back only while that can help.
func TestARefusalStillReachesItsClient(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		single := clusterIP(w.service("single", ready(w.b1))).over(lab.TCP)
		optedOut := clusterIP(w.service("opted-out", ready(w.b1, w.b2), withoutFailover)).over(lab.TCP)
		all := clusterIP(w.service("all", ready(w.a1, w.b1, w.b2))).over(lab.TCP)
		for _, pod := range []*lab.Pod{w.a1, w.b1, w.b2} {
			w.must(pod.Filter(lab.Refusal))
		}
		w.start()
		atOnce := want{outcome: lab.Refused, verdict: "forwarded"}
		expect := func(from *lab.Namespace, to target) error {
			for _, result := range burst(from, to, 40) {
				if err := atOnce.judge(w.a, result); err != nil {
					return err
				}
			}
			return nil
		}
		w.must(expect(w.client, single))
		w.must(expect(w.client, optedOut))

		traffic := w.newVisitors(patience).connect(w.client, all)
		w.eventually(func() error {
			out, err := w.a.Run("sh", "-ec", "for f in ip ip6; do nft list set $f sluice-failover retried-ips; done")
			if strings.Contains(out, "elements") {
				return fmt.Errorf("refusals are still held back:\n%s", out)
			}
			return err
		})
		w.must(expect(w.a2.Namespace, all)) // Also for a client that is new.
		for _, visit := range traffic.end() {
			if visit.Outcome != lab.Refused {
				w.Fatalf("%s: %s", visit.what, visit.Result)
			}
		}
		w.expectSeries(ejections, 0)
	})
}

func TestWithoutItsProxyARefusalIsOnlyLate(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		healthy := clusterIP(w.service("healthy", ready(w.a1, w.a2), toOtherPort))
		web := clusterIP(w.service("web", ready(w.b1, w.b2))).over(lab.TCP)
		proxy := w.start()
		proxy.Signal(syscall.SIGSTOP)
		defer proxy.Signal(syscall.SIGCONT)
		w.must(w.b1.Filter(lab.Refusal))
		w.must(w.b2.Filter(lab.Refusal))

		for _, request := range web.requests() {
			// The kernels' timers decide this, however busy the machine is. Without a bound it would take minutes.
			if got := refusalOf(w.client, request); got.Outcome != lab.Refused || !got.Slowed {
				w.Errorf("%s: %s after %v, want a late refusal", request, got, got.Handshake)
			}
		}
		proxy.Kill()
		w.expect(w.client, healthy, servedBy(w.a1, w.a2))

		// What the end of the lease does a minute later.
		lease, err := w.a.Run("nft", "list set ip sluice-failover lease")
		if w.must(err); !strings.Contains(lease, " expires ") && strings.Contains(lease, "elements") {
			w.Errorf("the lease never ends:\n%s", lease)
		}
		_, err = w.a.Run("nft", "flush set ip sluice-failover lease; flush set ip6 sluice-failover lease")
		w.must(err)
		w.must(tally(burst(w.a2.Namespace, web, 20)).Only(lab.Refused))
	})
}

func TestFailoversTableComesBackAndGoes(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := clusterIP(w.service("web", ready(w.a1, w.b1), asNodePort))
		awaitTables := func(want int) {
			w.Helper()
			w.eventually(func() error {
				if got := w.failoverTables(); len(got) != want {
					return fmt.Errorf("the node has %q, want %d tables", got, want)
				}
				return nil
			})
		}
		proxy := w.start()
		w.expect(w.client, web, servedBy(w.a1, w.b1))

		// As an administrator's saved ruleset is loaded.
		_, err := w.a.Run("sh", "-ec", `for f in ip ip6; do rules=$(nft list table $f sluice-failover)
			printf 'delete table %s sluice-failover\n%s\n' $f "$rules" | nft -f -; done`)
		w.must(err)
		_, err = w.a.Run("nft", "delete table ip sluice-failover; delete table ip6 sluice-failover")
		w.must(err)
		awaitTables(2)
		w.must(proxy.Stop())
		awaitTables(0)

		w.start().Kill()
		awaitTables(2)
		options := w.options()
		options.Env = []string{"SLUICE_FAILOVER=false"}
		w.startOn(w.a, options)
		awaitTables(0)
		w.must(w.b1.Filter(lab.Refusal))
		got := tally(burst(w.client, web.over(lab.TCP), 100))
		if got.Outcomes[lab.Refused] == 0 || got.Only(lab.Served, lab.Refused) != nil {
			w.Errorf("without failover got %v, want some refused at once", got.Outcomes)
		}
	})
}

func TestAConnectionThatHangsOnARemovedEndpointIsReset(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		dead, deleted := w.service("dead", ready(w.b1), asNodePort), w.service("deleted", ready(w.b1))
		alive, listed := w.service("alive", ready(w.b2)), w.service("listed", ready(w.b1))
		w.must(w.b2.Filter(sources("drop", w.a.IPs)...)) // Only its own packets can show that it is there.
		w.start()
		open := func(from *lab.Namespace, to target) []*lab.Flow {
			flows := w.openFlows(from, to.over(lab.TCP))
			for _, flow := range flows {
				w.must(flow.Ask().Err)
			}
			return flows
		}
		hanging := append(open(w.client, clusterIP(dead)), open(w.a.Namespace, clusterIP(dead))...)
		hanging = append(hanging, open(w.outside, nodePort(w.a, dead))...)
		hanging = append(hanging, open(w.client, clusterIP(deleted))...)
		idle, stillListed := open(w.client, clusterIP(dead)), open(w.client, clusterIP(listed))
		// Over a slow path, a client that keeps sending is always owed an acknowledgement.
		uploads := open(w.client, clusterIP(alive))
		w.must(w.b.DelayPods(300 * time.Millisecond))
		busy := w.newLoad()
		for i, flow := range uploads {
			w.must(flow.NoDelay())
			busy.add(fmt.Sprint("upload ", i), func() lab.Result {
				if err := flow.Send(); err != nil {
					return lab.Result{Outcome: lab.Closed, Err: err}
				}
				return lab.Result{Outcome: lab.Served}
			})
		}

		w.must(w.b1.Filter(lab.Silence))
		for _, flow := range append(stillListed, hanging...) {
			w.must(flow.Send())
		}
		w.setEndpoints(dead, ready(w.a1)...)
		w.setEndpoints(alive, ready(w.a1)...)
		w.remove(deleted)
		for _, flow := range hanging {
			if got := flow.KeepWaiting(patience); got.Outcome != lab.Closed {
				w.Fatalf("the connection from %s: %s, want a reset", got.Client, got)
			}
		}
		w.expectSeries("sluice_failover_resets_total", float64(len(hanging)))
		busy.expectOnly(lab.Served)

		w.must(w.b1.Filter())
		for _, flow := range idle {
			w.must(flow.Ask().Err)
		}
		for _, flow := range stillListed { // Its next retransmission may be far away.
			if got := flow.KeepWaiting(time.Millisecond); got.Outcome == lab.Closed {
				w.Errorf("a connection to an endpoint that the API lists: %s", got)
			}
		}
	})
}
