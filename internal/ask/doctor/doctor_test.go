package doctor

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/rest"

	"github.com/sluice/sluice/internal/ask/text"
)

// needAPI are the checks that cannot do without the API server.
var needAPI = []string{
	"node-name", "nodeport-ephemeral", "nodeport-conflicts", "nodeport-close-wait", "service-endpoints",
	"service-target-ports",
	"service-finalizers", "orphaned-slices", "apiserver-reachable", "apiserver-count",
}

func unchecked(report Report) []string {
	var names []string
	for _, o := range report.Checks {
		if o.Result == CouldNotCheck {
			names = append(names, o.Check)
		}
	}
	return names
}

func TestTheProxysRoleIsEnough(t *testing.T) {
	report, err := Run(t.Context(), Overrides{Kubeconfig: controlPlane.ProxyKubeconfig}, time.Minute)
	must(t, err)
	if len(report.Checks) != len(Names()) || len(unchecked(report)) > 0 {
		t.Errorf("not every check ran: %+v", report)
	}
}

func TestAMissingPermissionIsNoPass(t *testing.T) {
	nobody := func(e *exam) {
		e.api = newAPIClient(func() (*rest.Config, error) {
			config := rest.CopyConfig(controlPlane.Config)
			config.Impersonate.UserName = "nobody"
			return config, nil
		}, time.Minute)
	}
	for _, name := range needAPI {
		expect(t, examine(t, name, nobody), CouldNotCheck, "No permission: ", `User "nobody" cannot`,
			"system:node-proxier")
	}
}

func TestASilentAPIServerHoldsUpNoOtherCheck(t *testing.T) {
	silent := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
	}))
	defer silent.Close()
	kubeconfig := writeFile(t, filepath.Join(t.TempDir(), "kubeconfig"),
		`{clusters: [{name: c, cluster: {server: "`+silent.URL+`"}}], `+
			`contexts: [{name: c, context: {cluster: c}}], current-context: c}`)
	report, err := Run(t.Context(), Overrides{Kubeconfig: kubeconfig}, 200*time.Millisecond)
	must(t, err)
	if diff := cmp.Diff(needAPI, unchecked(report)); diff != "" {
		t.Errorf("checks without an answer (-want +got):\n%s", diff)
	}
	expect(t, report.Checks[len(report.Checks)-1], CouldNotCheck, "--timeout")
}

func TestTheManualListsEveryCheck(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/troubleshooting.md")
	must(t, err)
	var listed []string
	for _, row := range regexp.MustCompile("(?m)^\\| `([a-z-]+)` \\|").FindAllSubmatch(manual, -1) {
		listed = append(listed, string(row[1]))
	}
	if diff := cmp.Diff(Names(), listed); diff != "" {
		t.Errorf("(-checks +manual):\n%s", diff)
	}
}

func TestPrint(t *testing.T) {
	report := Report{Node: "a", SettingsFrom: "sluice (pid 1)", Checks: []Outcome{
		{Check: "one", Result: Pass, Finding: "All is 100% well."},
		{Check: "second", Result: Warn, Finding: "Bad.", Details: []string{"name\x1b[2J\n"}, Consequence: "Worse.",
			Fix: "Mend it."},
		{Check: "third", Result: CouldNotCheck, Finding: "No key.", Consequence: "Unknown.", Fix: "Get one."},
		{Check: "fourth", Result: CouldNotCheck, Finding: "No key.", Consequence: "Unknown.", Fix: "Get one."},
	}}
	var out strings.Builder
	report.Print(text.NewPrinter(&out))
	const want = `Node a, with the settings of sluice (pid 1)

pass             one     All is 100% well.
warn             second  Bad.
                 - name\x1b[2J\n
                 Consequence: Worse.
                 Fix: Mend it.
could-not-check  third   No key.
                 Consequence: Unknown.
                 Fix: Get one.
could-not-check  fourth  No key.

1 passed, 1 warned, 0 failed, 2 could not check
`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
