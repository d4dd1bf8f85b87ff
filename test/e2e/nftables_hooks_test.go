package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// A network plugin may mark or translate all that reaches its nat rules, and
// counts on Service traffic never getting there. Its chains are registered last.
func TestServicesComeBeforeALaterNATTable(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort)
		w.start()
		for _, family := range lab.Families {
			for _, protocol := range []string{"tcp", "udp"} {
				for _, rule := range [][]string{
					{"PREROUTING", "-j", "REDIRECT", "--to-ports=9"},
					{"OUTPUT", "-d", clusterIP(web).ips[family].String(), "-j", "REDIRECT", "--to-ports=9"},
					{"POSTROUTING", "-d", w.b1.IPs[family].String(), "-j", "SNAT", "--to-source",
						w.a.Gateway[family].String()},
				} {
					_, err := w.a.IPTables(w.backend, family,
						append([]string{"-t", "nat", "-p", protocol, "-A"}, rule...)...)
					w.must(err)
				}
			}
		}
		w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
		w.expect(w.a.Namespace, clusterIP(web), masqueradedTo(w.b1))
	})
}

// kube-proxy 1.29 starts so, and writes nothing if any of it fails.
func TestTheTableLeavesOlderKubeProxiesTheirNames(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort)
		w.must(w.start(nftablesMode).Stop())
		for _, hook := range []string{"input", "forward", "output"} {
			w.nft("add chain TABLE filter-" + hook + " { type filter hook " + hook + " priority -101; }")
		}
		w.nft("add set ip kube-proxy nodeport-ips { type ipv4_addr; }; delete set ip kube-proxy nodeport-ips")
		w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
	})
}

func TestLocalhostNodePortsInTheNFTablesMode(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		const gate = "--feature-gates=KubeProxyNFTablesLocalhostNodePorts=true"
		web := w.service("web", ready(w.a1, w.b1), asNodePort)
		localhost := at(loopback, nodePort(w.a, web).port)
		for _, half := range [][]string{
			{"--nodeport-addresses=primary,localhost"}, {gate, "--nodeport-addresses=all"},
		} {
			w.start(append(half, nftablesMode)...)
			w.expect(w.a.Namespace, localhost, closedPort)
		}

		w.start(nftablesMode, gate, "--nodeport-addresses=primary,localhost")
		w.expect(w.a.Namespace, localhost.only(lab.IPv4), masqueradedTo(w.a1, w.b1))
		w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
	})
}
