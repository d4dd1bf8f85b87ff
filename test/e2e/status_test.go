package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// reported is the part of "sluice status -o json" that the node can confirm.
type reported struct {
	Node, Backend   string
	Healthy, Synced bool
	Families        []struct {
		Name                                lab.Family
		Services, Endpoints, Rules, Pending int
		Backoff                             struct{ Failures int }
	}
	Lock  struct{ Holder string }
	Ports struct {
		Held      int
		Busy, Hit []struct {
			Port     int32
			Protocol string
			Hits     int
		}
	}
	Ejected []struct {
		Service, Pod, Node, Cause string
		Endpoint                  netip.AddrPort
		InUse                     bool
	}
	Quarantined []struct{ Service, Error string }
	Repairs     []struct{ What string }
}

// awaitReport waits until "sluice status -o json" on node a passes a test.
func (w *world) awaitReport(want string, test func(reported) bool) {
	w.Helper()
	w.eventually(func() error {
		got, err := lab.Query[reported](w.proxies[w.a], "status")
		if err == nil && !test(got) {
			return fmt.Errorf("status says %+v, want %s", got, want)
		}
		return err
	})
}

// awaitNote waits until explain has a note on a Service that contains a phrase.
func (w *world) awaitNote(service, phrase string) {
	w.Helper()
	w.eventually(func() error {
		got, err := lab.Query[struct{ Frontends []explained }](w.proxies[w.a], "explain", w.namespace+"/"+service)
		if err == nil && !strings.Contains(strings.Join(got.Frontends[0].Notes, "\n"), phrase) {
			return fmt.Errorf("explain notes %q, want %q", got.Frontends[0].Notes, phrase)
		}
		return err
	})
}

func TestStatusCountsWhatIsInTheKernel(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		w.service("web", ready(w.a1, w.b1), asNodePort)
		w.service("empty", nil)
		proxy := w.start()

		got, err := lab.Query[reported](proxy, "status")
		w.must(err)
		if got.Node != w.a.Name || got.Backend != string(w.backend) || !got.Healthy || !got.Synced ||
			len(got.Families) != 2 {
			w.Fatalf("status says %+v, want %s healthy on %s in two families", got, w.a.Name, w.backend)
		}
		if want := 2 * socketsPerPort; got.Ports.Held != want {
			w.Errorf("status says that %d sockets hold ports, want %d for TCP and UDP", got.Ports.Held, want)
		}
		planesRules := "^-A (KUBE-|SLUICE-)"
		if w.backend == lab.NFTables { // The mode's few rules in iptables are not counted.
			planesRules = "^-A [a-z@]"
		}
		for _, family := range got.Families {
			rules := 0
			for _, table := range []string{"mangle", "nat", "filter"} {
				rules += len(w.rules(family.Name, table).
					Matching(planesRules)) - len(w.rules(family.Name, table).
					Matching(" type .* hook "))
			}
			// Each of web's two ports has two endpoints.
			if family.Services != 2 || family.Endpoints != 4 || family.Rules != rules || family.Pending != 0 {
				w.Errorf("status says %+v, want 2 Services, 4 endpoints, %d rules and nothing pending", family, rules)
			}
		}
	})
}

func TestExplainFindsAServiceByEachOfItsNames(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.b1), asNodePort, singleStack(lab.IPv4))
		proxy := w.start()
		result := w.outside.Ask(nodePort(w.a, web).only(lab.IPv4).requests()[0])
		w.must(result.Err)
		names := []string{w.namespace + "/web", fmt.Sprint(nodePort(w.a, web).port)}
		if w.backend != lab.NFTables { // There, Services share their chains.
			names = append(names, w.chainsWith(lab.IPv4, "-p tcp .*DNAT --to")[0])
		}
		for _, name := range names {
			answer, err := lab.Query[struct{ Frontends []explained }](proxy, "explain", name, "--from",
				result.Client.Addr().String())
			w.must(err)
			if len(answer.Frontends) == 0 {
				w.Errorf("explain %s names no frontend", name)
			}
			for _, frontend := range answer.Frontends {
				if err := frontend.confirm(proxy.Node, "forwarded", []lab.Result{result}); err != nil {
					w.Errorf("%s: %v", name, err)
				}
			}
		}
	})
}

func TestStatusAndExplainSayThatWritesFail(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		crash := w.newFault(lab.IPv4)
		w.startWrapped(crash.dir)

		crash.on()
		w.setEndpoints(web, w.b1.Endpoint)
		w.awaitReport("a backoff in IPv4", func(s reported) bool { return s.Families[0].Backoff.Failures > 0 })
		w.awaitNote("web", "writes are failing")

		crash.off()
		w.awaitReport("no backoff", func(s reported) bool { return s.Families[0].Backoff.Failures == 0 })
	})
}
