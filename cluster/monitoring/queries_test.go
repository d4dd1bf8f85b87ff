// Package monitoring holds alert rules and a dashboard. Its tests keep them, and
// docs/metrics.md, true to what a running Sluice exports.
package monitoring

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

// query is a PromQL expression, with the texts that show its result's labels.
type query struct {
	owner, expr, texts string
}

func alertQueries(t *testing.T) []query {
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert, Expr string
				Annotations struct{ Summary, Description string }
			}
		}
	}
	must(t, yaml.Unmarshal([]byte(read(t, "alerts.yaml")), &file))
	var queries []query
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			queries = append(queries,
				query{rule.Alert, rule.Expr, rule.Annotations.Summary + rule.Annotations.Description})
		}
	}
	if len(queries) == 0 {
		t.Fatal("alerts.yaml has no rules")
	}
	return queries
}

var labelValues = regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)

func dashboardQueries(t *testing.T) []query {
	var dashboard struct {
		Templating struct {
			List []struct{ Name, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	must(t, json.Unmarshal([]byte(read(t, "dashboard.json")), &dashboard))
	var queries []query
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries,
				query{panel.Title, strings.ReplaceAll(target.Expr, "$__rate_interval", "5m"), target.LegendFormat})
		}
	}
	if len(queries) == 0 {
		t.Fatal("dashboard.json has no queries")
	}
	for _, variable := range dashboard.Templating.List {
		if m := labelValues.FindStringSubmatch(variable.Query); m != nil {
			queries = append(queries, query{"$" + variable.Name, m[1], "{{" + m[2] + "}}"})
		}
	}
	return queries
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.Command("promtool", args...).CombinedOutput(); err != nil {
		t.Fatalf("promtool %s (from Debian's package prometheus): %v\n%s", strings.Join(args, " "), err, out)
	}
}

func TestAlerts(t *testing.T) {
	promtool(t, "check", "rules", "--lint-fatal", "alerts.yaml")
	promtool(t, "test", "rules", "alerts_test.yaml")
	tests := read(t, "alerts_test.yaml")
	for _, alert := range alertQueries(t) {
		if !strings.Contains(tests, "- alertname: "+alert.owner+"\n") {
			t.Errorf("alerts_test.yaml does not make %s fire", alert.owner)
		}
	}
}

func TestDashboardQueriesParse(t *testing.T) {
	var rules strings.Builder
	rules.WriteString("groups:\n- name: dashboard\n  rules:\n")
	for i, q := range dashboardQueries(t) {
		fmt.Fprintf(&rules, "  - {record: query%d, expr: %q}\n", i, q.expr)
	}
	path := filepath.Join(t.TempDir(), "rules.yaml")
	must(t, os.WriteFile(path, []byte(rules.String()), 0o600))
	promtool(t, "check", "rules", path)
}
