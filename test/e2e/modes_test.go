package e2e

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice/sluice/pkg/report"
	"github.com/sluice/sluice/test/lab"
)

func TestTheModeChoosesAddressesAndSuggestsAPlane(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		flags, want          string
		secondary, localhost bool
	}{
		{"--dataplane=nftables", "iptables on nftables, random", true, true},
		{"--proxy-mode=nftables", "nftables on nftables, random", false, false},
		{"--proxy-mode=nftables --dataplane=iptables", "nftables on iptables, random", false, false},
		{"--proxy-mode=ipvs", "ipvs on iptables, round-robin", true, false},
		{"--proxy-mode=ipvs --ipvs-scheduler=mh", "ipvs on iptables, source-hash", true, false},
		{"--proxy-mode=ipvs --ipvs-scheduler=sh --dataplane=nftables", "ipvs on nftables, source-hash", true, false},
	} {
		inWorld(t, c.flags, func(w *world) {
			web, empty := w.service("web", ready(w.b1), asNodePort), w.service("empty", nil, asNodePort)
			w.start(strings.Fields(c.flags)...)
			status := w.awaitFullReport(c.want, func(s report.Status) bool {
				return fmt.Sprintf("%s on %s, %s", s.Mode, s.Dataplane, s.Scheduler) == c.want
			})
			w.awaitLog(fmt.Sprintf("mode=%q dataplane=%q", status.Mode, status.Dataplane))
			if response, err := w.a.Get(lab.MetricsURL + "/proxyMode"); err != nil || response.Body != status.Mode {
				w.Errorf("/proxyMode: got %+v, %v; want %s", response, err, status.Mode)
			}
			w.expect(w.outside, nodePort(w.a, web), masqueradedTo(w.b1))
			w.expect(w.outside, nodePort(w.a, empty), refused)
			w.expect(w.client, clusterIP(empty), refused)
			for addr, want := range map[netip.Addr]bool{
				w.a.Gateway[lab.IPv4]: c.secondary, netip.MustParseAddr("127.0.0.1"): c.localhost,
			} {
				request := lab.Request{To: netip.AddrPortFrom(addr, uint16(web.Spec.Ports[0].NodePort))}
				if result := w.a.Ask(request); (result.Outcome == lab.Served) != want {
					w.Errorf("%s was %s; want served: %t", request, result, want)
				}
			}
		})
	}
}

func TestWithoutIPTablesAutoTakesNFTables(t *testing.T) {
	t.Parallel()
	inWorld(t, "broken", func(w *world) {
		web := w.service("web", ready(w.b1))
		options := w.options("--proxy-mode=iptables")
		options.Backend, options.PathFirst = "", w.TempDir()
		for _, backend := range []lab.Backend{lab.NFT, lab.Legacy} {
			for _, family := range lab.Families {
				w.must(lab.WriteScript(filepath.Join(options.PathFirst, backend.Tool(family, "-restore")),
					"#!/bin/sh\necho no such module >&2; exit 3\n"))
			}
		}
		if code, err := w.launch(w.a, options).Wait(patience); code != 1 {
			w.Errorf("with the mode given: exit code %d (%v), want 1", code, err)
		}
		options.Flags = nil
		w.startOn(w.a, options)
		w.awaitLog("instead.*no such module")
		w.expectRulesIn(inNFTables)
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func askForScheduler(name string) edit {
	return func(s *corev1.Service) { s.Annotations = map[string]string{"sluice/scheduler": name} }
}

func TestAWrongSchedulerFallsBack(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1, w.b1), askForScheduler("fastest\n\x1b[31m"))
		proxy := w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.a1, w.b1))
		w.awaitLog("sluice/scheduler must be one of")
		expect := func(scheduler string, fallback bool) {
			w.Helper()
			answer, err := lab.Query[report.Explanation](proxy, "explain", w.namespace+"/web")
			w.must(err)
			status, err := lab.Query[report.Status](proxy, "status")
			w.must(err)
			f := answer.Frontends[0]
			if f.Scheduler != scheduler || strings.Contains(fmt.Sprint(f.Notes), "the scheduler is") != fallback ||
				(len(status.SchedulerFallbacks) == 1) != fallback {
				w.Errorf("got %s, %q and %v; want %s, and a fall-back: %t", f.Scheduler, f.Notes,
					status.SchedulerFallbacks, scheduler, fallback)
			}
		}
		expect("random", true)

		w.update(web, askForScheduler("round-robin"))
		w.settle()
		expect("round-robin", false)

		w.update(web, askForScheduler("source-hash"))
		w.settle()
		expect("source-hash", false)
	})
}

func TestSourceRangesHoldInTheIPVSMode(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		w.exposed(ready(w.b1), sourceRanges("192.0.2.0/24", "2001:db8::100/128"))
		w.start("--proxy-mode=ipvs")
		w.expect(w.outside, balancer, masqueradedTo(w.b1))
		w.expect(w.client, balancer, dropped)

		w.start("--proxy-mode=ipvs")
		w.expectSeries("sluice_writes_total kind=rewrite", 0)
	})
}
