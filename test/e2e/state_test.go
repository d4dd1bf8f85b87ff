package e2e

import (
	"fmt"
	"strings"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/test/lab"
)

// tables reads tables of node a in both families, by "FAMILY TABLE".
func (w *world) tables(names ...string) map[string]lab.Rules {
	w.Helper()
	tables := map[string]lab.Rules{}
	for _, family := range lab.Families {
		for _, name := range names {
			tables[string(family)+" "+name] = w.rules(family, name)
		}
	}
	return tables
}

// awaitTables waits until node a's tables are as an earlier call of tables found
// them. Unused chains may go in a write of their own.
func (w *world) awaitTables(want map[string]lab.Rules, names ...string) {
	w.Helper()
	w.eventually(func() error {
		if diff := cmp.Diff(want, w.tables(names...)); diff != "" {
			return fmt.Errorf("rules differ (-want +got):\n%s", diff)
		}
		return nil
	})
}

// restingTables is tables once the unused chains and sets of nftables are gone,
// which stay for a while.
func (w *world) restingTables(names ...string) (tables map[string]lab.Rules) {
	w.Helper()
	w.eventually(func() error {
		tables = w.tables(names...)
		for _, rules := range tables {
			for _, line := range rules.Matching(`^:(service-sluice/|@.*-\d+ )`) {
				name := strings.Fields(line)[0][1:]
				if len(rules.Matching(`^-A (\S+ .*`+name+`( |$)|`+name+` type )`)) == 0 {
					return fmt.Errorf("nothing uses %s", name)
				}
			}
		}
		return nil
	})
	return tables
}

// awaitNoRules waits until no nat or filter line on node a matches.
func (w *world) awaitNoRules(pattern string) {
	w.Helper()
	w.eventually(func() error {
		for name, rules := range w.tables("nat", "filter") {
			if left := rules.Matching(pattern); len(left) > 0 {
				return fmt.Errorf("%s still has:\n%s", name, left)
			}
		}
		return nil
	})
}

// usage is what a proxy could leak.
type usage struct{ descriptors, goroutines int }

func (w *world) usage() usage {
	w.Helper()
	descriptors, err := w.proxies[w.a].Descriptors()
	w.must(err)
	return usage{descriptors, int(w.metrics().Sum("go_goroutines"))}
}

// awaitUsage waits until node a's proxy uses no more than it did.
func (w *world) awaitUsage(baseline usage) {
	w.Helper()
	w.eventually(func() error {
		if got := w.usage(); got.descriptors > baseline.descriptors || got.goroutines > baseline.goroutines {
			return fmt.Errorf("the proxy uses %+v, and used %+v", got, baseline)
		}
		return nil
	})
}

// awaitNoConnections waits until a port of node a has no TCP socket in any state
// but that of a listener.
func (w *world) awaitNoConnections(port int32) {
	w.Helper()
	w.eventually(func() error {
		sockets, err := w.a.Run("ss", "-Htan", "state", "connected", fmt.Sprint("sport = :", port))
		if sockets != "" {
			return fmt.Errorf("%d sockets are left on port %d", strings.Count(sockets, "\n"), port)
		}
		return err
	})
}
