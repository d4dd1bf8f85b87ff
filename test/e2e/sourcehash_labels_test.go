package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

func TestTheIPv6SourceHashNeedsNoLabelsLeavesMarksAloneAndRollsBack(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		const draws = "^:KUBE-SEP-0"
		members := w.replicas(5)
		web := w.service("web", members, askForScheduler("source-hash"))
		twin := w.service("twin", members, askForScheduler("source-hash"), affinity(3600))
		w.addClientRanges()
		w.startOn(w.a, w.upstreamOptions())
		w.settle()
		upstreamNAT := w.tables("nat")

		// Another program's marks are set before the draws, and must be there after them.
		mangle := func(chain string, rule ...string) {
			w.iptables(append([]string{"-t", "mangle", "-A", chain}, rule...)...)
		}
		mangle("PREROUTING", "-j", "MARK", "--set-mark", "0x55550000")
		mangle("PREROUTING", "-j", "CONNMARK", "--set-mark", "0x5555aaaa")
		mangle("FORWARD", "-m", "mark", "!", "--mark", "0x55550000/0xffffbfff", "-j", "DROP")
		mangle("FORWARD", "-m", "connmark", "!", "--mark", "0x5555aaaa", "-j", "DROP")

		w.startOn(w.a, w.lacking("connlabel"))
		w.awaitLog(`lacks an iptables extension.*connlabel`)
		w.awaitNoRules(draws)
		clients := throng{w, clusterIP(web).only(lab.IPv6), 100}
		first := clients.visit()

		w.start()
		if len(w.rules(lab.IPv6, "nat").Matching(draws)) == 0 {
			w.Fatal("there are no shared chains")
		}
		clients.expectStillAt(first, "with labels")
		throng{w, clusterIP(twin).only(lab.IPv6), 100}.expectStillAt(first, "at a Service with the same endpoints")

		w.startOn(w.a, w.upstreamOptions())
		w.awaitUpstreamNAT(upstreamNAT)
		clients.visit()
	})
}
