package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// A setup is a proxy, and where it keeps its rules.
type setup struct {
	sluice bool
	place  string // an iptables backend, or "nftables"
}

const inNFTables = "nftables"

var rulePlaces = []string{string(lab.NFT), string(lab.Legacy), inNFTables}

func (s setup) String() string {
	if s.sluice {
		return "sluice-" + s.place
	}
	return "upstream-" + s.place
}

// optionsFor gives the nftables mode the iptables of a backend, which upstream
// uses to clean up.
func (w *world) optionsFor(s setup, backend lab.Backend) lab.ProxyOptions {
	options := w.options()
	if !s.sluice {
		options = w.upstreamOptions()
	}
	options.Backend = lab.Backend(s.place)
	if s.place == inNFTables {
		options.Backend, options.Flags = backend, append(options.Flags, "--proxy-mode=nftables")
	}
	return options
}

// placesWithRules returns where node a has Service rules, in either family.
func (w *world) placesWithRules() (places []string) {
	w.Helper()
	tables, err := w.a.Run("nft", "list tables")
	w.must(err)
	hasTable := strings.Contains(tables, "kube-proxy")
	for _, backend := range []lab.Backend{lab.NFT, lab.Legacy} {
		chains := "^:(KUBE-(SERVICES|SVC|SEP|EXT|NODEPORTS|FORWARD|POSTROUTING)|SLUICE)"
		if hasTable && backend == lab.NFT && w.isSluice(w.a) &&
			!slices.Contains(w.proxies[w.a].Options.Flags, "--proxy-mode=nftables") {
			// The other modes have a part in the firewall.
			chains = "^:(KUBE-(SERVICES|SVC|SEP|EXT|POSTROUTING)|SLUICE-0)"
		}
		if slices.ContainsFunc(lab.Families, func(family lab.Family) bool {
			saved, err := w.a.Run(backend.Tool(family, "-save"))
			w.must(err)
			return len(lab.Rules(strings.Split(saved, "\n")).Matching(chains)) > 0
		}) {
			places = append(places, string(backend))
		}
	}
	if hasTable {
		places = append(places, inNFTables)
	}
	return places
}

func (w *world) expectRulesIn(places ...string) {
	w.Helper()
	if got := w.placesWithRules(); !slices.Equal(got, places) {
		w.Errorf("there are Service rules in %v, want them in %v", got, places)
	}
}

// awaitFullReport waits for a status of node a's proxy that passes a test.
func (w *world) awaitFullReport(what string, test func(report.Status) bool) (status report.Status) {
	w.Helper()
	w.eventually(func() (err error) {
		status, err = lab.Query[report.Status](w.proxies[w.a], "status")
		if err == nil && !test(status) {
			return fmt.Errorf("want %s, got %+v", what, status)
		}
		return err
	})
	return status
}

// inWorld runs a subtest that chooses its proxies itself.
func inWorld(t *testing.T, name string, play func(*world)) {
	variant(t, name, sluiceBinary, lab.NFT, play)
}

func TestEverySwap(t *testing.T) {
	t.Parallel()
	var setups []setup
	for _, place := range rulePlaces {
		setups = append(setups, setup{true, place}, setup{false, place})
	}
	for _, from := range setups {
		for _, to := range setups {
			if from != to && (from.sluice || to.sluice) {
				inWorld(t, fmt.Sprint(from, "_to_", to), func(w *world) { w.swap(from, to) })
			}
		}
	}
}

func (w *world) swap(from, to setup) {
	backend := lab.NFT
	if from.place == string(lab.Legacy) {
		backend = lab.Legacy
	}
	web := w.exposed(ready(w.a1, w.b1))
	empty := w.service("empty", nil, asNodePort)
	w.startOn(w.a, w.optionsFor(from, backend))
	// In another mode, kube-proxy removes the old rules before it writes its own.
	seamless := to.sluice || (from.place == inNFTables) == (to.place == inNFTables)
	load := w.newLoad()
	if seamless {
		load.connect(w.client, clusterIP(web))
		load.connect(w.a.Namespace, clusterIP(web).only(lab.IPv4))
		load.connect(w.outside, nodePort(w.a, web).only(lab.IPv6))
		load.converse(w.client, clusterIP(web).only(lab.IPv6))
		load.converse(w.outside, balancer.only(lab.IPv4))
		load.run()
	}

	w.startOn(w.a, w.optionsFor(to, backend))
	if !to.sluice && from.place != to.place && from.place != inNFTables && to.place != inNFTables {
		// kube-proxy never looks at the other backend.
		_, err := w.a.Run(w.binary, "--cleanup", "--iptables-backend="+from.place)
		w.must(err)
	}
	if to.sluice {
		w.expectRulesIn(to.place)
	}
	load.expectOnly(lab.Served)

	// No old rule may steer a connection, or refuse one.
	w.setEndpoints(web, w.a2.Endpoint)
	w.setEndpoints(empty, w.b1.Endpoint)
	w.settle()
	w.expect(w.client, clusterIP(web), servedBy(w.a2))
	w.expect(w.a.Namespace, clusterIP(empty), masqueradedTo(w.b1))
	w.expect(w.outside, nodePort(w.a, empty), masqueradedTo(w.b1))
}

func TestRetiringCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	for _, place := range []string{string(lab.Legacy), inNFTables} {
		inWorld(t, place, func(w *world) {
			w.service("web", ready(w.b1))
			w.startOn(w.a, w.optionsFor(setup{false, place}, lab.NFT))
			proxy := w.start("--retire-leftovers=false")
			w.awaitFullReport("the leftovers of both families", func(s report.Status) bool {
				return len(s.Leftovers) == 2
			})
			w.awaitLog("Found leftover Service rules.*" + place)
			w.expectRulesIn(string(lab.NFT), place)
			answer, err := lab.Query[report.Explanation](proxy, "explain", w.namespace+"/web")
			w.must(err)
			if !strings.Contains(fmt.Sprint(answer.Notes), place) {
				w.Errorf("explain's notes are %q, want %s named", answer.Notes, place)
			}

			w.must(proxy.Stop())
			_, err = w.a.Run(w.binary, "--cleanup", "--proxy-mode=ipvs")
			w.must(err)
			w.expectRulesIn()
		})
	}
}

func TestRetiringKeepsAChainThatOthersUse(t *testing.T) {
	t.Parallel()
	inWorld(t, "portmap", func(w *world) {
		w.service("web", ready(w.b1))
		w.start()
		expectForeignRules := w.addForeignRules()
		w.start("--dataplane=nftables")
		w.expectRulesIn(inNFTables)
		expectForeignRules()
		if len(w.rules(lab.IPv4, "nat").Matching("^-A KUBE-MARK-MASQ -j MARK")) != 1 {
			w.Errorf("KUBE-MARK-MASQ marks no more:\n%s", w.rules(lab.IPv4, "nat"))
		}
	})
}
