package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func otherBackend(backend lab.Backend) lab.Backend {
	if backend == lab.NFT {
		return lab.Legacy
	}
	return lab.NFT
}

// expectBackend starts Sluice and asserts which backend alone gets its rules.
func (w *world) expectBackend(want lab.Backend, flags ...string) {
	w.Helper()
	web := w.service("web", ready(w.b1))
	options := w.options(flags...)
	options.Backend = ""
	w.startOn(w.a, options)

	w.expect(w.client, clusterIP(web), servedBy(w.b1))
	for _, backend := range lab.IPTablesBackends {
		rules, err := w.a.Rules(backend, lab.IPv4, "nat")
		w.must(err)
		if used := len(rules.Matching("KUBE-")) > 0; used != (backend == want) {
			w.Errorf("want rules in %s alone, but %s has:\n%s", want, backend, rules)
		}
	}
}

func TestTheBackendIsKubelets(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		w.iptables("-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
		w.expectBackend(w.backend)
	})
}

func TestTheBackendIsNFTWithoutAHint(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		w.iptables("-A", "INPUT", "-p", "tcp", "--dport", "22", "-j", "ACCEPT")
		w.expectBackend(lab.NFT)
	})
}

func TestTheBackendCanBeOverridden(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		w.iptables("-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
		other := otherBackend(w.backend)
		w.expectBackend(other, "--iptables-backend="+string(other))
	})
}
