package e2e

import (
	"fmt"
	"strings"

	"github.com/sluice/sluice/test/lab"
)

// startWrapped is start with a folder of wrappers.
func (w *world) startWrapped(dir string, flags ...string) *lab.Proxy {
	w.Helper()
	options := w.options(flags...)
	options.PathFirst = dir
	return w.startOn(w.a, options)
}

// wrapBoth is wrap for both families.
func (w *world) wrapBoth(dir, code string) {
	w.Helper()
	for _, family := range lab.Families {
		w.wrap(dir, family, code)
	}
}

// command runs an iptables command on node a in one family.
func (w *world) command(family lab.Family, format string, args ...any) string {
	w.Helper()
	out, err := w.a.IPTables(w.backend, family, strings.Fields(fmt.Sprintf(format, args...))...)
	w.must(err)
	return out
}

// checkSeries takes a metric's name and labels, separated by spaces.
func (w *world) checkSeries(series string, least, most float64) error {
	w.Helper()
	if got := w.series(series); got < least || got > most {
		return fmt.Errorf("%s is %v, want %v to %v", series, got, least, most)
	}
	return nil
}

// series waits for the metric to exist: the ports answer before the proxier is made.
func (w *world) series(series string) float64 {
	w.Helper()
	fields := strings.Fields(series)
	var metrics lab.Metrics
	w.eventually(func() error {
		metrics = w.metrics()
		if metrics[fields[0]] == nil {
			return fmt.Errorf("there is no metric %s", fields[0])
		}
		return nil
	})
	return metrics.Sum(fields[0], fields[1:]...)
}

func (w *world) expectSeries(series string, want float64) {
	w.Helper()
	if err := w.checkSeries(series, want, want); err != nil {
		w.Error(err)
	}
}

func (w *world) awaitSeries(series string, want float64) {
	w.Helper()
	w.eventually(func() error { return w.checkSeries(series, want, want) })
}

func (w *world) awaitSeriesAbove(series string, limit float64) {
	w.Helper()
	w.eventually(func() error {
		if got := w.series(series); got <= limit {
			return fmt.Errorf("%s is %v, want more than %v", series, got, limit)
		}
		return nil
	})
}

// awaitChecks waits for n whole rounds of the proxy's check for drift, which are a
// second apart. It is how a test gives the proxy time to do what it must not.
func (w *world) awaitChecks(n float64) {
	w.Helper()
	const checks = "sluice_drift_checks_total ip_family=IPv4"
	w.awaitSeriesAbove(checks, w.series(checks)+n)
}
