package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

// spoiled returns options that leave all choices to the proxy, with shell code in
// front of the world's iptables programs of one kind.
func (w *world) spoiled(suffix, code string) lab.ProxyOptions {
	w.Helper()
	options := w.options()
	options.Backend, options.PathFirst = "", w.TempDir()
	for _, family := range lab.Families {
		tool := w.backend.Tool(family, suffix)
		path, err := exec.LookPath(tool)
		w.must(err)
		script := fmt.Sprintf("#!/bin/sh\n%s\nexec %s \"$@\"\n", code, path)
		w.must(lab.WriteScript(filepath.Join(options.PathFirst, tool), script))
	}
	return options
}

func TestNoPassingErrorChangesThePlaneOrItsFeatures(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		const once = `if mkdir "$0.once" 2>/dev/null; then %s; fi`
		const noMemory = "echo 'Cannot allocate memory' >&2; exit 4"
		web := w.service("web", ready(w.a1, w.b1), affinity(3600))
		w.iptables("-t", "mangle", "-N", "KUBE-IPTABLES-HINT")
		w.start()
		rules, load := w.tables("nat", "filter", "mangle"), w.newLoad()
		load.connect(w.client, clusterIP(web))

		for _, options := range []lab.ProxyOptions{w.spoiled("", "kill -9 $$"), w.spoiled("-restore", noMemory)} {
			if code, err := w.launch(w.a, options).Wait(patience); code != 1 {
				w.Errorf("under a fault that lasts: exit code %d (%v), want 1", code, err)
			}
		}
		for _, options := range []lab.ProxyOptions{
			w.spoiled("", fmt.Sprintf(once, "kill -9 $$")),
			w.spoiled("-restore", fmt.Sprintf(once, noMemory)),
			// The probe of all features fails, and then the first of them alone.
			w.spoiled("-restore",
				`if (mkdir "$0.1" || mkdir "$0.2") 2>/dev/null; then echo no such match >&2; exit 2; fi`),
		} {
			w.startOn(w.a, options)
			w.awaitFullReport("no change", func(s report.Status) bool {
				return s.Backend == string(w.backend) && len(s.Degraded) == 0
			})
			w.expectSeries("sluice_writes_total", 0)
		}
		w.expectRulesIn(string(w.backend))
		w.awaitTables(rules, "nat", "filter", "mangle")
		load.expectOnly(lab.Served)
	})
}

// The last release has the source hash only on nftables, and goes there for it.
func TestAnUpgradeBringsANodeWithTheSourceHashBackToIPTables(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		flags := []string{"--proxy-mode=ipvs", "--ipvs-scheduler=sh"}
		web := w.exposed(ready(w.a1, w.b1))
		w.startOn(w.a, w.optionsOfRelease(lastRelease, flags...))
		w.expectRulesIn(inNFTables)
		load := w.newLoad()
		load.connect(w.client, clusterIP(web))
		load.connect(w.a.Namespace, clusterIP(web))
		load.connect(w.outside, nodePort(w.a, web))
		load.converse(w.outside, balancer)
		load.run()

		w.start(flags...)
		w.expectRulesIn(string(w.backend))
		load.expectOnly(lab.Served)
		crowd := w.newCrowd(clusterIP(web))
		crowd.expectStillAt(crowd.visit())
	})
}
