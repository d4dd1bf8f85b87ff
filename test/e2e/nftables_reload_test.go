package e2e

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// listRuleset returns what an nft prints, which must not warn.
func (w *world) listRuleset(suite debian.Suite, options ...string) []byte {
	w.Helper()
	var listing, warnings bytes.Buffer
	cmd := w.a.Command(w.toolsOf(suite).Program("nft"), append(options, "list", "ruleset")...)
	cmd.Stdout, cmd.Stderr = &listing, &warnings
	if err := w.a.Do(cmd.Run); err != nil || warnings.Len() > 0 {
		w.Fatalf("nft %s %v: %v\n%.1000s", suite.NFT, options, err, &warnings)
	}
	return listing.Bytes()
}

// A node may save its firewall, and load it when it boots.
func TestAListedRulesetLoadsAgain(t *testing.T) {
	backendScenario(t, lab.NFTables, func(w *world) {
		web, _ := w.everyKindOfService()
		hashed := w.service("hashed", ready(w.a1, w.b1), askForScheduler("source-hash"))
		inTurn := w.service("in-turn", ready(w.a1, w.b1), askForScheduler("round-robin"))
		plain, empty := w.service("plain", ready(w.a1, w.b1)), w.service("none", nil)
		sticky := w.service("sticky", ready(w.a1, w.b1, w.b2), affinity(60))
		w.start(nftablesMode)
		crowds := []crowd{w.newCrowd(clusterIP(sticky)), w.newCrowd(clusterIP(hashed))}
		crowds[0].visit()
		// Entries now get more time than they were created for.
		w.update(sticky, affinity(3600))
		w.settle()
		backends := [][]string{crowds[0].visit(), crowds[1].visit()}
		steers := func() {
			w.Helper()
			for i, crowd := range crowds {
				crowd.expectStillAt(backends[i])
			}
			w.expect(w.client, clusterIP(plain), servedBy(w.a1, w.b1))
			w.expect(w.client, clusterIP(inTurn).over(lab.TCP), servedBy(w.a1, w.b1))
			w.expect(w.client, clusterIP(empty).over(lab.TCP), refused)
			w.expect(w.a1.Namespace, clusterIP(web).over(lab.TCP), masqueradedTo(w.a1).and(servedBy(w.b1)))
			w.expect(w.outside, balancer.over(lab.TCP), masqueradedTo(w.a1, w.b1))
			w.expect(w.client, balancer.over(lab.TCP), dropped)
		}

		saved := map[debian.Suite][]byte{}
		for _, suite := range debian.Suites {
			saved[suite] = w.listRuleset(suite)
			if !json.Valid(w.listRuleset(suite, "--json")) {
				w.Errorf("nft %s lists no valid JSON", suite.NFT)
			}
		}
		// nft 0.9.8 reads no key that has a drawn number beside another field.
		for _, suite := range []debian.Suite{debian.Bookworm, debian.Trixie} {
			w.must(w.proxies[w.a].Stop())
			path := filepath.Join(w.TempDir(), "ruleset")
			w.save(path, "flush ruleset\n"+string(saved[suite]))
			_, err := w.a.Run(w.toolsOf(suite).Program("nft"), "-f", path)
			w.must(err)
			steers()
			w.start(nftablesMode)
			steers()
		}
		w.setEndpoints(sticky, w.a2.Endpoint)
		w.settle()
		w.expect(w.client, clusterIP(sticky), servedBy(w.a2))
	})
}
