package monitoring

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	dto "github.com/prometheus/client_model/go"

	"github.com/sluice/sluice/test/lab"
)

func TestAgainstARunningProxy(t *testing.T) {
	metrics := scrape(t)
	exported := newCatalogue(metrics)

	t.Run("queries use only what exists", func(t *testing.T) {
		for _, q := range slices.Concat(alertQueries(t), dashboardQueries(t)) {
			for _, mistake := range exported.mistakes(q) {
				t.Errorf("%s: %s", q.owner, mistake)
			}
		}
	})
	t.Run("mistakes are found", func(t *testing.T) {
		for q, want := range map[query]string{
			{expr: `rate(sluce_writes_total[5m]) > 0`}:   "there is no metric sluce_writes_total",
			{expr: `sluice_services_bucket`}:             "there is no metric sluice_services_bucket",
			{expr: `sluice_writes_total{cause!="lock"}`}: "sluice_writes_total has no label cause",
			{expr: `sluice_writes_total{kind="lock"}`}: `sluice_writes_total has no series ` +
				`with kind="lock"`,
			{expr: `sum by (job, table) (sluice_writes_total)`}:     "none of its metrics has the label table",
			{expr: `sluice_services`, texts: "{{ $labels.node }}"}:  "none of its metrics has the label node",
			{expr: `sluice_services`, texts: "{{family}} Services"}: "none of its metrics has the label family",
		} {
			if got := exported.mistakes(q); !slices.Equal(got, []string{want}) {
				t.Errorf("%+v: got %q, want %q", q, got, want)
			}
		}
	})
	t.Run("the manual lists every metric", func(t *testing.T) { checkManual(t, metrics) })
}

// catalogue maps the names of series to their labels, and those to their values.
type catalogue map[string]map[string][]string

func newCatalogue(metrics lab.Metrics) catalogue {
	c := catalogue{"up": {}} // Prometheus's own.
	for name, family := range metrics {
		labels := map[string][]string{}
		for _, series := range family.GetMetric() {
			for _, pair := range series.GetLabel() {
				labels[pair.GetName()] = append(labels[pair.GetName()], pair.GetValue())
			}
		}
		if family.GetType() != dto.MetricType_HISTOGRAM {
			c[name] = labels
			continue
		}
		c[name+"_count"], c[name+"_sum"], c[name+"_bucket"] = labels, labels, maps.Clone(labels)
		c[name+"_bucket"]["le"] = nil
	}
	return c
}

// Enough of PromQL to find names; promtool has checked the syntax.
var (
	grouping = regexp.MustCompile(`\b(?:by|without|on|ignoring) \(([^)]*)\)`)
	// syntax is ranges, functions and operators that are words.
	syntax   = regexp.MustCompile(`\[\w+\]|\w+\s*\(|\b(?:and|or|unless|bool)\b`)
	selector = regexp.MustCompile(`\b([a-zA-Z_]\w*)(?:\{([^}]*)\})?`)
	matcher  = regexp.MustCompile(`(\w+)(=~|!~|!=|=)"([^"]*)"`)
	shown    = regexp.MustCompile(`\$labels\.(\w+)|\{\{(\w+)\}\}`)
)

// fromPrometheus reports whether a scrape adds the label to every series.
func fromPrometheus(label string) bool { return label == "job" || label == "instance" }

func (c catalogue) mistakes(q query) []string {
	var mistakes, used []string
	available := map[string][]string{}
	bare := syntax.ReplaceAllString(grouping.ReplaceAllString(q.expr, ""), " ")
	for _, m := range selector.FindAllStringSubmatch(bare, -1) {
		mistakes = append(mistakes, c.selectorMistakes(m[1], m[2])...)
		maps.Copy(available, c[m[1]])
	}
	for _, m := range grouping.FindAllStringSubmatch(q.expr, -1) {
		used = append(used, strings.Split(m[1], ", ")...)
	}
	for _, m := range shown.FindAllStringSubmatch(q.texts, -1) {
		used = append(used, m[1]+m[2])
	}
	for _, label := range used {
		if _, ok := available[label]; !ok && !fromPrometheus(label) {
			mistakes = append(mistakes, "none of its metrics has the label "+label)
		}
	}
	return mistakes
}

func (c catalogue) selectorMistakes(name, matchers string) []string {
	labels, exists := c[name]
	if !exists {
		return []string{"there is no metric " + name}
	}
	var mistakes []string
	for _, m := range matcher.FindAllStringSubmatch(matchers, -1) {
		label, isRegexp, value := m[1], strings.Contains(m[2], "~"), m[3]
		switch values, ok := labels[label]; {
		case fromPrometheus(label):
		case !ok:
			mistakes = append(mistakes, fmt.Sprintf("%s has no label %s", name, label))
		case !isRegexp && !slices.Contains(values, value):
			mistakes = append(mistakes, fmt.Sprintf("%s has no series with %s=%q", name, label, value))
		}
	}
	return mistakes
}

// manualRow is a line of a table: name, type, labels, meaning.
var manualRow = regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (\\w+) \\| ([^|]*)\\|(.*)\\|$")

func checkManual(t *testing.T, metrics lab.Metrics) {
	want, got := map[string]string{}, map[string]string{}
	for name, family := range metrics {
		if !strings.HasPrefix(name, "sluice_") && !strings.HasPrefix(name, "kubeproxy_") {
			continue
		}
		var labels []string
		for _, pair := range family.GetMetric()[0].GetLabel() {
			labels = append(labels, "`"+pair.GetName()+"`")
		}
		want[name] = strings.ToLower(family.GetType().String()) + " " + strings.Join(labels, ", ")
	}
	for _, row := range manualRow.FindAllStringSubmatch(read(t, "../../docs/metrics.md"), -1) {
		// Whether the kernel has nfacct is not the test's to choose.
		if name := row[1]; metrics[name] != nil || !strings.Contains(row[4], "nfacct") {
			got[name] = row[2] + " " + strings.TrimSpace(row[3])
		}
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("docs/metrics.md differs from /metrics (-exported +documented):\n%s", diff)
	}
}
