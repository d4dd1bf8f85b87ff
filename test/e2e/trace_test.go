package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/test/lab"
)

// A tracing is a run of sluice trace on node a.
type tracing struct {
	w *world
	*lab.Process
}

// startTrace returns once the trace follows connections. It ends with the first one.
func (w *world) startTrace(target string, from netip.Addr, flags ...string) tracing {
	w.Helper()
	args := append([]string{"trace", target, "--from", from.String(), "--duration=1h", "--count=1"}, flags...)
	process, err := w.a.Start(w.a.Command(w.binary, args...), w.a.Dir)
	w.must(err)
	w.Cleanup(process.Kill)
	w.eventually(func() error {
		if log := process.Log(); !strings.Contains(log, "Waiting up to") && !process.Exited() {
			return fmt.Errorf("trace has not begun: %s", log)
		}
		return nil
	})
	return tracing{w, process}
}

// output waits for an exit status, and returns what follows the first line.
func (t tracing) output(status int) string {
	t.w.Helper()
	if got, err := t.Wait(patience); got != status || err != nil {
		t.w.Fatalf("trace ends with %d, %v, want %d:\n%s", got, err, status, t.Log())
	}
	_, out, _ := strings.Cut(t.Log(), "\n")
	return out
}

// A traceCase is a connection, and what the trace must say of it in each family and protocol.
type traceCase struct {
	name    string
	from    *lab.Namespace
	to      target
	verdict result.TraceVerdict
	// endpoint, rule and reason are checked if they are set. The rule is part of "table chain index text".
	endpoint     *lab.Pod
	rule, reason string
	// connect replaces a plain request.
	connect func(to netip.AddrPort)
}

// expectTraces runs all traces at once, so each must also keep to its own client and address.
func (w *world) expectTraces(cases ...traceCase) {
	w.Helper()
	var connects, checks []func()
	for _, c := range cases {
		for _, request := range c.to.requests() {
			family := lab.FamilyOf(request.To.Addr())
			// Only an answer depends on the speed of the test. It ends the trace, so it can have all the time it needs.
			grace := 4 * time.Second
			request.Timeout = time.Millisecond
			if c.verdict == result.Answered {
				grace, request.Timeout = patience, patience
			}
			trace := w.startTrace(request.String(), c.from.IPs[family], "-o", "json", fmt.Sprint("--grace=", grace))
			connects = append(connects, func() {
				if c.connect != nil {
					c.connect(request.To)
				} else {
					c.from.Ask(request)
				}
			})
			checks = append(checks, func() { w.checkTrace(c, family, trace) })
		}
	}
	for _, step := range slices.Concat(connects, checks) {
		step()
	}
}

func (w *world) checkTrace(c traceCase, family lab.Family, trace tracing) {
	w.Helper()
	status := 1
	if c.verdict == result.Answered {
		status = 0
	}
	out := trace.output(status)
	got := decode[result.Trace](w, out)
	if got.Verdict != c.verdict || len(got.Outcomes) != 1 || got.Outcomes[0].Connections != 1 {
		w.Errorf("%s: want one connection that is %s, got %s", c.name, c.verdict, out)
		return
	}
	o, rules := got.Outcomes[0], ""
	for _, r := range o.Rules {
		rules += fmt.Sprintln(r.Table, r.Chain, r.Index, r.Text)
	}
	if c.endpoint != nil && (o.Endpoint.Addr() != c.endpoint.IPs[family] || o.Pod != c.endpoint.Name || o.Node == "") ||
		!strings.Contains(o.Reason, c.reason) || !strings.Contains(rules, c.rule) || c.rule != "" && len(o.Rules) != 1 {
		w.Errorf("%s: want the rule %q, the reason %q and the endpoint; got %s", c.name, c.rule, c.reason, out)
	}
}

// plant adds a rule in both families. In it, CLIENT and the names of pods in capitals stand for their addresses.
func (w *world) plant(rule string) {
	w.Helper()
	for _, family := range lab.Families {
		text := rule
		for _, pod := range w.pods {
			text = strings.ReplaceAll(text, strings.ToUpper(pod.Name), pod.IPs[family].String())
		}
		w.command(family, "%s", text)
	}
}

// nftIn runs a script in a namespace.
func (w *world) nftIn(ns *lab.Namespace, script string) {
	w.Helper()
	_, err := ns.Output(w.a.Command("nft", script))
	w.must(err)
}

// withoutFailover keeps a Service's only endpoint in use, whatever it does.
func withoutFailover(s *corev1.Service) {
	s.Annotations = map[string]string{"sluice/failover": "false"}
}

func TestTraceTellsWhatTheEndpointDid(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web, empty := w.service("web", ready(w.b1), asNodePort), w.service("empty", nil)
		closed := w.service("closed", ready(w.a2), withoutFailover)
		silent := w.service("silent", ready(w.b2), withoutFailover)
		// With a choice of endpoints, failover holds the refusal back, and this client is gone before it ends.
		allClosed := w.service("all-closed", ready(w.a1, w.a2))
		w.servers[w.a1].Close()
		w.servers[w.a2].Close()
		w.silence(w.b2)
		w.start()
		node := w.a.Namespace
		tcp := func(s *corev1.Service) target { return clusterIP(s).over(lab.TCP) }
		w.expectTraces(
			traceCase{name: "pod", from: w.client, to: clusterIP(web), verdict: result.Answered, endpoint: w.b1},
			traceCase{name: "outside", from: w.outside, to: nodePort(w.a, web).over(lab.TCP), verdict: result.Answered},
			traceCase{name: "node", from: node, to: tcp(web), verdict: result.Answered, endpoint: w.b1},
			traceCase{name: "closed", from: w.client, to: clusterIP(closed), verdict: result.Refused, endpoint: w.a2},
		)
		w.expectTraces(
			traceCase{name: "lost", from: w.client, to: clusterIP(silent), verdict: result.Unanswered, endpoint: w.b2},
			traceCase{name: "held back", from: w.client, to: tcp(allClosed), verdict: result.Refused},
			traceCase{name: "node, silent", from: node, to: tcp(silent), verdict: result.Unanswered, endpoint: w.b2},
			traceCase{name: "empty", from: w.client, to: tcp(empty), verdict: result.Refused, reason: "no usable"},
			traceCase{name: "node, empty", from: node, to: tcp(empty), verdict: result.Refused, reason: "no usable"},
		)
	})
}

func TestTraceNamesTheRule(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		denied, untracked := w.service("denied", ready(w.b1)), w.service("untracked", ready(w.a2), asNodePort)
		oneWay := w.service("one-way", ready(w.b2), withoutFailover)
		w.start()
		w.plant("-N POLICY")
		w.plant("-A POLICY -s A1 -j DROP") // Its counter rises too, but for another client.
		w.plant("-A POLICY -s CLIENT -d B1 -m comment --comment deny-client -j DROP")
		w.plant("-A POLICY -s B2 -d CLIENT -j DROP")
		w.plant("-I FORWARD -j POLICY")
		for family, addr := range clusterIP(untracked).ips {
			w.command(family, "-t raw -A PREROUTING -d %s -j NOTRACK", addr)
		}
		port := untracked.Spec.Ports[0].NodePort
		w.plant(fmt.Sprintf("-t raw -A PREROUTING -p tcp --dport %d -j CT --notrack", port))
		w.expectTraces(
			traceCase{
				name: "policy", from: w.client, to: clusterIP(denied),
				verdict: result.Dropped, rule: "filter POLICY 2 -s",
			},
			traceCase{
				name: "other client", from: w.a1.Namespace, to: clusterIP(denied).over(lab.TCP),
				verdict: result.Dropped, rule: "filter POLICY 1 -s",
			},
			traceCase{
				name: "answer", from: w.client, to: clusterIP(oneWay),
				verdict: result.Dropped, rule: "filter POLICY 3 -s", endpoint: w.b2, reason: "its answer",
			},
			traceCase{
				name: "NOTRACK", from: w.client, to: clusterIP(untracked).over(lab.TCP),
				verdict: result.Untracked, rule: "raw PREROUTING 1 -d",
			},
			traceCase{
				name: "NOTRACK of a NodePort", from: w.outside, to: nodePort(w.a, untracked).over(lab.TCP),
				verdict: result.Untracked, rule: "raw PREROUTING 2 -p",
			},
		)

		w.plant("-F POLICY")
		w.plant("-t mangle -P FORWARD DROP")
		w.expectTraces(traceCase{
			name: "chain's policy, and no Service", from: w.client, to: at(w.b1.IPs, otherPort).over(lab.TCP),
			verdict: result.Dropped, rule: "mangle FORWARD 0",
		})
	})
}

func TestTraceNamesARuleOfNFTables(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.start()
		w.nftIn(w.a.Namespace, `table inet wall {
			chain deny { counter; meta l4proto tcp drop comment "no web"; meta l4proto udp reject; }
			chain passing { type filter hook forward priority -10; jump deny; }
			chain own { type filter hook output priority 10; tcp dport 8080 drop; }
		}`)
		tcp, udp := clusterIP(web).over(lab.TCP), clusterIP(web).over(lab.UDP)
		w.expectTraces(
			traceCase{name: "drop", from: w.client, to: tcp, verdict: result.Dropped, rule: "inet wall deny 2 no web"},
			traceCase{name: "reject", from: w.client, to: udp, verdict: result.Refused, rule: "inet wall deny 3"},
			traceCase{name: "node", from: w.a.Namespace, to: tcp, verdict: result.Dropped, rule: "inet wall own 1"},
		)
	})
}

func TestTraceInTheIPVSMode(t *testing.T) {
	modeScenario(t, ipvsMode, func(w modeWorld) {
		web, untracked := w.service("web", ready(w.b1)), w.service("untracked", ready(w.b1))
		w.run()
		w.settle()
		for family, addr := range clusterIP(untracked).ips {
			w.command(family, "-t raw -A PREROUTING -d %s -j NOTRACK", addr)
		}
		tcp := clusterIP(web).over(lab.TCP)
		w.expectTraces(
			traceCase{name: "pod", from: w.client, to: tcp, verdict: result.Answered, endpoint: w.b1},
			traceCase{name: "node", from: w.a.Namespace, to: tcp, verdict: result.Answered, endpoint: w.b1},
			traceCase{
				name: "NOTRACK", from: w.client, to: clusterIP(untracked).over(lab.TCP),
				verdict: result.Untracked, rule: "raw PREROUTING 1",
			},
		)
	})
}

func TestTraceOfDropsThatAreNoVerdictOfARule(t *testing.T) {
	backendScenario(t, lab.NFT, func(w *world) {
		queued, unrouted := w.service("queued", ready(w.b1)), w.service("unrouted", ready(w.b2))
		w.start()
		w.plant("-I FORWARD -d B1 -j NFQUEUE --queue-num 7") // Nothing listens there.
		for _, addr := range w.b2.IPs {
			w.ip("route", "add", "blackhole", addr.String())
		}
		w.expectTraces(
			traceCase{
				name: "queue", from: w.client, to: clusterIP(queued).over(lab.TCP),
				verdict: result.Dropped, rule: "-j NFQUEUE", reason: "queued them for a program",
			},
			traceCase{
				name: "route", from: w.client, to: clusterIP(unrouted).over(lab.TCP),
				verdict: result.Dropped, reason: "No rule was seen",
			},
		)
	})
}

// serveLarge answers the first byte of each connection with more than fits a packet.
func (w *world) serveLarge(pod *lab.Pod) {
	w.servers[pod].Close()
	var listener net.Listener
	w.must(pod.Do(func() (err error) {
		listener, err = net.Listen("tcp", fmt.Sprint(":", lab.TargetPort))
		return err
	}))
	w.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			defer conn.Close()
			if _, err := conn.Read(make([]byte, 1)); err == nil {
				_, _ = conn.Write(make([]byte, 1400)) // It is meant to be lost.
			}
		}
	}()
}

func TestTraceFindsAnMTUBlackHole(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		upload, download := w.service("upload", ready(w.b1)), w.service("download", ready(w.b2))
		w.serveLarge(w.b2)
		w.start()
		w.nftIn(w.b.Namespace, "table inet hole { chain passing { type filter hook forward priority 0; "+
			"meta length > 1300 drop; }; }")
		send := func(from *lab.Namespace, size int) func(netip.AddrPort) {
			return func(to netip.AddrPort) {
				w.must(from.Do(func() error {
					conn, err := net.DialTimeout("tcp", to.String(), patience)
					if err == nil {
						w.Cleanup(func() { conn.Close() })
						_, err = conn.Write(make([]byte, size))
					}
					return err
				}))
			}
		}
		up, down := clusterIP(upload).over(lab.TCP), clusterIP(download).over(lab.TCP)
		const lostUpload = "client's data did not reach the endpoint. If only large packets"
		w.expectTraces(
			traceCase{"upload", w.client, up, result.Stalled, w.b1, "", lostUpload, send(w.client, 1400)},
			traceCase{"node's", w.a.Namespace, up, result.Stalled, w.b1, "", lostUpload, send(w.a.Namespace, 1400)},
			traceCase{"download", w.client, down, result.Stalled, w.b2, "", "too small an MTU", send(w.client, 1)},
			traceCase{"small", w.a1.Namespace, up, result.Answered, w.b1, "", "", nil},
		)
	})
}

func TestTraceChangesNothingAndLeavesNothing(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web, other := w.service("web", ready(w.a1)), w.service("other", ready(w.a1))
		w.start()
		name, client := w.namespace+"/web", w.client.IPs[lab.IPv4]
		tables := func() string {
			out, err := w.a.Run("nft", "list tables")
			w.must(err)
			return out
		}
		before, rules := tables(), w.restingTables(ownedTables...)

		// Only this client's connections to this Service count.
		trace := w.startTrace(name, client)
		w.expect(w.a2.Namespace, clusterIP(web), servedBy(w.a1))
		w.expect(w.client, clusterIP(other), servedBy(w.a1))
		trace.Signal(syscall.SIGINT)
		w.expectPhrases(trace.output(1), "Saw none", "never arrived")

		trace = w.startTrace(name, client, "--count=3", "--grace=1m")
		w.connectTimes(w.client, clusterIP(web).only(lab.IPv4).over(lab.UDP), 3, lab.Served)
		w.expectPhrases(trace.output(0), "3 connections to ",
			fmt.Sprintf("answered by pod %s (%s) on this node", w.a1.Name, w.a1.IPs.Port(lab.IPv4, lab.TargetPort)))

		trace = w.startTrace(name, client, "--count=10000")
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
		if tables() == before {
			w.Errorf("the trace has no table to leave behind")
		}
		trace.Kill()
		w.awaitTaps(0)
		w.eventually(func() error {
			if after := tables(); after != before {
				return fmt.Errorf("the tables were\n%sand are\n%s", before, after)
			}
			return nil
		})
		w.awaitTables(rules, ownedTables...)

		from := "--from=" + client.String()
		w.runSluice(1, "trace", name, from, "--duration=1ms")
		w.runSluice(2, "trace", name)
		w.runSluice(2, "trace", clusterIP(web).ips.Port(lab.IPv6, 80).String(), from)
		w.runSluice(4, "trace", w.namespace+"/wbe", from)
	})
}

func TestTopAndProbesPointToADropOnTheNode(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web, silent := w.service("web", ready(w.b1)), w.service("silent", ready(w.b2), withoutFailover)
		w.silence(w.b2)
		w.start()
		w.plant("-I FORWARD -s CLIENT -d B1 -j DROP")
		name, client := w.namespace+"/web", w.client.IPs[lab.IPv4].String()
		w.expectPhrases(w.runSluice(0, "explain", name, "--from", client, "--probe", "--probe-timeout=1m"),
			"every endpoint answered", "dialled from this node ("+w.a.IPs[lab.IPv4].String(),
			"sluice trace "+name+" --from "+client)

		// A drop counts only once it is half a second old, so a starved command may need another try.
		w.eventually(func() error {
			finish := w.startTop()
			w.awaitTaps(1)
			w.connectTimes(w.a1.Namespace, clusterIP(web).over(lab.TCP), 4, lab.Served)
			var asking sync.WaitGroup
			for _, to := range []*corev1.Service{web, web, web, silent} {
				for _, request := range clusterIP(to).over(lab.TCP).requests() {
					request.Timeout = 1500 * time.Millisecond // The SYN is repeated once.
					asking.Go(func() { w.client.Ask(request) })
				}
			}
			asking.Wait()
			dropped := map[string]uint64{}
			for _, row := range finish().Services {
				dropped[row.Service] = row.Dropped
			}
			w.awaitTaps(0)
			if dropped[name] != 6 || dropped[w.namespace+"/silent"] != 0 {
				return fmt.Errorf("the drops are %v, want 6 of web alone", dropped)
			}
			return nil
		})
	})
}
