package e2e

import (
	"net/netip"
	"os/exec"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

var loopback = lab.ParseIPs("127.0.0.1", "::1")

func TestNodePortAddresses(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort)
		onEth0 := nodePort(w.a, web)
		onBridge, onLoopback := at(w.a.Gateway, onEth0.port), at(loopback, onEth0.port)

		w.start()
		w.expect(w.client, onBridge, masqueradedTo(w.b1))

		w.start("--nodeport-addresses=primary")
		w.expect(w.client, onEth0, masqueradedTo(w.b1))
		w.expect(w.client, onBridge, closedPort)
		w.expect(w.a.Namespace, onLoopback, closedPort)

		w.start("--nodeport-addresses=10.244.0.0/24") // A family without a CIDR keeps all.
		w.expect(w.client, onBridge, masqueradedTo(w.b1))
		w.expect(w.client, onEth0.only(lab.IPv4), closedPort)
		w.expect(w.client, onEth0.only(lab.IPv6), masqueradedTo(w.b1))
	})
}

func TestLocalhostNodePorts(t *testing.T) {
	scenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort)
		localhost := at(loopback, nodePort(w.a, web).port)

		w.start("--iptables-localhost-nodeports=false")
		w.expect(w.a.Namespace, localhost, closedPort)
		if got, err := w.a.ReadProc("sys/net/ipv4/conf/all/route_localnet"); got != "0" {
			w.Errorf("route_localnet is %q (%v), want it left at 0", got, err)
		}

		w.start()
		w.expect(w.a.Namespace, localhost.only(lab.IPv4), masqueradedTo(w.a1, w.b1))
		// Clients of "localhost" fall back to IPv4 only if ::1 refuses.
		w.expect(w.a.Namespace, localhost.only(lab.IPv6), closedPort)
	})
}

// exposeLoopback returns a request from outside that reaches a server on node a's loopback.
func (w *world) exposeLoopback() lab.Request {
	w.Helper()
	server, err := w.a.Serve(lab.TargetPort)
	w.must(err)
	w.Cleanup(func() { server.Close() })
	request := lab.Request{To: netip.MustParseAddrPort("127.0.0.2:8080"), From: w.outside.IPs[lab.IPv4]}
	w.must(w.outside.Sysctl("net/ipv4/conf/all/route_localnet=1"))
	_, err = w.outside.Output(exec.Command("ip", "route", "del", "local", "127.0.0.0/8", "table", "local"))
	w.must(err)

	w.must(w.a.Sysctl("net/ipv4/conf/all/route_localnet=1"))
	if result := w.outside.Ask(request); result.Outcome != lab.Served {
		w.Fatalf("without the guard the request was %s, so this scenario proves nothing", result)
	}
	return request
}

// Localhost NodePorts need route_localnet, which alone would let neighbours reach
// whatever listens on the node's loopback (CVE-2020-8558).
func TestLocalhostGuard(t *testing.T) {
	scenario(t, func(w *world) {
		request := w.exposeLoopback()
		w.start()
		if result := w.outside.Ask(request); result.Outcome != lab.Lost {
			w.Errorf("the node's loopback was %s, want the request dropped", result)
		}
	})
}

func TestForwardingUnderADropPolicy(t *testing.T) {
	sharedIPTablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), asNodePort)
		w.iptables("-P", "FORWARD", "DROP")
		w.start()

		w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
		w.expect(w.outside, at(w.a1.IPs, lab.TargetPort), unserved)
	})
}

func TestInvalidPacketsAreDroppedUnlessConntrackIsLiberal(t *testing.T) {
	sharedIPTablesScenario(t, func(w *world) {
		for _, run := range []struct {
			flag  string
			rules int
		}{{"--conntrack-tcp-be-liberal=false", 1}, {"--conntrack-tcp-be-liberal=true", 0}} {
			w.start(run.flag)
			got := w.rules(lab.IPv4, "filter").Matching(`^-A KUBE-FORWARD .*INVALID.* -j DROP`)
			if len(got) != run.rules {
				w.Errorf("with %s, want %d rules that drop invalid packets, got %q", run.flag, run.rules, got)
			}
		}
	})
}
