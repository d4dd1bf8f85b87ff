package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/test/lab"
)

// These flags leave drift to the quick checks, or to the full comparison too.
const (
	neverCompare = "--iptables-sync-period=1h"
	oftenCompare = "--iptables-sync-period=1s"
)

var ownedTables = []string{"mangle", "nat", "filter"}

// whileFrozen keeps the proxy from mending what is only half broken.
func (w *world) whileFrozen(damage func()) {
	w.proxies[w.a].Signal(syscall.SIGSTOP)
	defer w.proxies[w.a].Signal(syscall.SIGCONT)
	damage()
}

// flushTables does what a firewall's reload does: one commit for each table.
func (w *world) flushTables(names ...string) {
	w.Helper()
	if w.backend == lab.NFTables {
		w.nft("flush table TABLE")
		return
	}
	for _, family := range lab.Families {
		cmd := w.a.Command(w.backend.Tool(family, "-restore"), "-w", "60")
		cmd.Stdin = strings.NewReader("*" + strings.Join(names, "\nCOMMIT\n*") + "\nCOMMIT\n")
		_, err := w.a.Output(cmd)
		w.must(err)
	}
}

// chainsWith returns the nat chain of each rule that matches.
func (w *world) chainsWith(family lab.Family, pattern string) []string {
	w.Helper()
	var chains []string
	for _, rule := range w.rules(family, "nat").Matching(`^-A .*` + pattern) {
		chains = append(chains, strings.Fields(rule)[1])
	}
	if len(chains) == 0 {
		w.Fatalf("no %s rule matches %s", family, pattern)
	}
	return slices.Compact(chains)
}

func TestFlushedTablesAreRepaired(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web, empty := w.exposed(ready(w.a1, w.b1)), w.service("empty", nil)
		w.start(neverCompare)
		rules := w.tables(ownedTables...)

		for _, names := range [][]string{{"nat"}, {"filter"}, {"mangle"}, ownedTables} {
			w.flushTables(names...)
			flushed := time.Now()
			w.awaitTables(rules, ownedTables...)
			w.Logf("%v came back after %v", names, time.Since(flushed).Round(time.Millisecond))
			w.awaitLog(`Repairing rules that another program changed.*` + names[0])
		}
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.expect(w.client, clusterIP(empty), refused)
		w.await(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
	})
}

func TestFlowsThatBeganDuringAFlushGetThrough(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.start(neverCompare)
		w.settle()
		w.awaitChecks(1) // The passes over conntrack at start would also do it.

		var flows sockets
		w.whileFrozen(func() {
			if w.backend == lab.NFTables {
				w.nft("flush chain TABLE services")
			}
			for _, family := range lab.Families {
				// Frozen, the proxy may be holding its lock.
				cmd := w.a.Command(w.backend.Tool(family, ""), "-t", "nat", "-F")
				cmd.Env = append(cmd.Env, "XTABLES_LOCKFILE="+w.a.LockPath()+".other")
				_, err := w.a.Output(cmd)
				w.must(err)
			}
			flows = w.openSockets(w.client, clusterIP(web))
		})
		flows.awaitPod(w.b1)
	})
}

func TestALostJumpComesBackOnce(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start(neverCompare)
		rules := w.tables("nat")

		w.iptables("-t", "nat", "-D", "PREROUTING", "1")
		w.awaitTables(rules, "nat")
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
		w.awaitLog("nat PREROUTING lost its jump to KUBE-SERVICES")
		w.awaitReport("the lost jump among the repairs", func(s reported) bool {
			return len(s.Repairs) > 0 && strings.Contains(s.Repairs[0].What, "nat PREROUTING lost its jump")
		})

		// A jump among several may come back in another place.
		forward := func() []string {
			return slices.Sorted(slices.Values(w.rules(lab.IPv4, "filter").Matching("^-A FORWARD")))
		}
		jumps := forward()
		w.command(lab.IPv4, "-D FORWARD 2")
		w.awaitLog("filter FORWARD lost its jump")
		w.settle()
		if diff := cmp.Diff(jumps, forward()); diff != "" {
			w.Errorf("the jumps differ (-want +got):\n%s", diff)
		}
	})
}

func TestAHitOnAHeldPortPromptsARepair(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		port := nodePort(w.a, w.service("web", ready(w.b1), asNodePort)).over(lab.TCP)
		w.start(neverCompare)

		// The table keeps its size, and its top chains stay: no quick check sees this.
		for _, family := range lab.Families {
			for _, chain := range w.chainsWith(family, `KUBE-EXT-\w+ -j KUBE-SVC-`) {
				w.command(family, "-t nat -R %s 2 -j RETURN", chain)
			}
		}
		rest := w.tables("nat")
		w.awaitChecks(1)
		w.awaitTables(rest, "nat")

		for _, request := range port.requests() {
			if result := w.outside.Ask(request); result.Outcome != lab.Closed {
				w.Errorf("%s was %s, want it to reach the held port", request, result)
			}
		}
		w.awaitNoRules(`^-A KUBE-EXT-\w+ -j RETURN`)
		w.expect(w.outside, port, masqueradedTo(w.b1))
	})
}

func TestOneChangedRuleIsRepairedAlone(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1))
		w.service("other", ready(w.a1, w.b2), asNodePort)
		dir, writes := w.recordWrites()
		w.startWrapped(dir, oftenCompare)
		rules, before := w.tables("nat"), writes()
		chains := w.chainsWith(lab.IPv4, regexp.QuoteMeta(w.b1.IPs[lab.IPv4].String()))

		w.command(lab.IPv4, "-t nat -D %s 2", chains[0])
		w.awaitTables(rules, "nat")
		w.awaitLog(`drift="a chain of Service ` + w.namespace + `/web was edited"`)
		w.command(lab.IPv4, "-t nat -R %s 2 -p udp -j DNAT --to-destination 10.244.9.9:9", chains[1])
		w.awaitTables(rules, "nat")
		w.awaitLog(`(?s)(The rules are repaired.*){2}`)

		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		for line := range strings.Lines(strings.TrimSpace(strings.TrimPrefix(writes(), before))) {
			if !strings.Contains(line, chains[0]) && !strings.Contains(line, chains[1]) {
				w.Errorf("the repairs also wrote %s", line)
			}
		}
	})
}

// expectLeftInPeace calls a neighbour once a second for several full comparisons,
// and asserts that the proxy writes nothing.
func (w *world) expectLeftInPeace(neighbour func(round int)) {
	w.Helper()
	w.awaitSeries("sluice_oldest_pending_change_seconds", 0)
	const rewrites = "sluice_writes_total kind=rewrite"
	writes := w.series(rewrites)
	for round := range 5 {
		neighbour(round)
		w.awaitChecks(1)
	}
	w.expectSeries(rewrites, writes)
	w.expectSeries("sluice_repairs_total", 0)
}

func TestABusyNeighbourKeepsFirstPlaceAndCausesNoWrite(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start(oftenCompare)
		w.iptables("-t", "nat", "-N", "NEIGHBOUR")
		w.iptables("-t", "nat", "-I", "PREROUTING", "-j", "NEIGHBOUR")

		w.expectLeftInPeace(func(round int) {
			w.iptables("-t", "nat", "-F", "NEIGHBOUR")
			if round%2 == 0 { // The table grows and shrinks.
				w.iptables("-t", "nat", "-A", "NEIGHBOUR", "-p", "tcp", "--dport", fmt.Sprint(1+round), "-j", "RETURN")
			}
		})

		w.setEndpoints(web, w.b1.Endpoint)
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		for name, rules := range w.tables("nat") {
			got := rules.Matching("^-A (PREROUTING|service-sluice/nat-prerouting jump)")
			if len(got) != 2 || got[0] != "-A PREROUTING -j NEIGHBOUR" {
				w.Errorf("%s has:\n%s\nwant the neighbour's jump and then one of the proxy's", name, got)
			}
		}
	})
}

func TestANativeRuleCausesNoRepairs(t *testing.T) {
	backendScenario(t, lab.NFT, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start(oftenCompare)
		addNative := func(int) { // iptables cannot print it.
			_, err := w.a.Run("nft",
				"add rule ip nat PREROUTING ip saddr { 192.0.2.1, 192.0.2.2 } ct state new meta mark set 5")
			w.must(err)
		}
		w.expectLeftInPeace(addNative)

		w.setEndpoints(web, w.b1.Endpoint)
		w.start(oftenCompare)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
		w.expectLeftInPeace(addNative)
		chain, err := w.a.Run("nft", "list chain ip nat PREROUTING")
		w.must(err)
		if strings.Count(chain, "jump KUBE-SERVICES") != 1 || strings.Count(chain, "192.0.2.2") != 10 {
			w.Errorf("want one jump and ten native rules, got:\n%s", chain)
		}
	})
}
