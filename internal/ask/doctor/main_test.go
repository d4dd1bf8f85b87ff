package doctor

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/procfs"

	"github.com/sluice/sluice/test/lab"
)

// The tests share one network namespace and one API server, so they run one
// after the other and each undoes its fault.
var controlPlane *lab.ControlPlane

// standInEnv makes the test binary a process that only waits to be looked at.
const standInEnv = "DOCTOR_TEST_STAND_IN"

func TestMain(m *testing.M) {
	if os.Getenv(standInEnv) != "" {
		fmt.Println("started")
		time.Sleep(time.Hour)
		return
	}
	lab.Enter()
	var err error
	controlPlane, err = lab.StartControlPlane(context.Background(), lab.ControlPlaneOptions{})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	defer controlPlane.Close()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(out)
}

// change runs one script now and the other when the test ends.
func change(t *testing.T, do, undo string) {
	t.Helper()
	shell(t, do)
	t.Cleanup(func() { shell(t, undo) })
}

// setSysctl changes a sysctl of the test's network namespace for one test.
func setSysctl(t *testing.T, name, value string) {
	t.Helper()
	path := filepath.Join("/proc/sys", strings.ReplaceAll(name, ".", "/"))
	old, err := os.ReadFile(path)
	must(t, err)
	must(t, os.WriteFile(path, []byte(value+"\n"), 0))
	t.Cleanup(func() { must(t, os.WriteFile(path, old, 0)) })
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o755))
	return path
}

// examine runs one check with no more rights than the proxy has.
func examine(t *testing.T, name string, adjustments ...func(*exam)) Outcome {
	t.Helper()
	return examineWith(t, Overrides{Kubeconfig: controlPlane.ProxyKubeconfig}, name, adjustments...)
}

func examineWith(t *testing.T, overrides Overrides, name string, adjustments ...func(*exam)) Outcome {
	t.Helper()
	proc, err := procfs.NewDefaultFS()
	must(t, err)
	e := newExam(t.Context(), discoverSettings(t.Context(), overrides), proc, time.Minute)
	for _, adjust := range adjustments {
		adjust(e)
	}
	report, err := e.run(t.Context(), []string{name})
	must(t, err)
	return report.Checks[0]
}

func wording(o Outcome) string {
	return strings.Join(append([]string{o.Finding, o.Consequence, o.Fix}, o.Details...), "\n")
}

// expect compares the result, and looks for phrases anywhere in the outcome.
func expect(t *testing.T, o Outcome, want Result, phrases ...string) {
	t.Helper()
	if o.Result != want {
		t.Fatalf("%s: got %s, want %s:\n%s", o.Check, o.Result, want, wording(o))
	}
	if advised := o.Consequence != "" && o.Fix != ""; o.Finding == "" || advised == (want == Pass) {
		t.Errorf("%s: a %s with the wrong parts: %+v", o.Check, want, o)
	}
	for _, phrase := range phrases {
		if !strings.Contains(wording(o), phrase) {
			t.Errorf("%s: %q is missing from:\n%s", o.Check, phrase, wording(o))
		}
	}
}

func expectDetails(t *testing.T, o Outcome, want ...string) {
	t.Helper()
	if diff := cmp.Diff(want, o.Details); diff != "" {
		t.Errorf("%s: details (-want +got):\n%s", o.Check, diff)
	}
}

// applyFix runs the first command that the outcome's fix quotes.
func applyFix(t *testing.T, o Outcome, replacements ...string) {
	t.Helper()
	shell(t, strings.NewReplacer(replacements...).Replace(strings.Split(o.Fix, "`")[1]))
}

// kubectl returns an administrator's command line.
func kubectl(t *testing.T) string {
	t.Helper()
	binary, err := lab.FindBinary("kubectl")
	must(t, err)
	return fmt.Sprintf("%s --kubeconfig=%s --cache-dir=%s", binary, controlPlane.AdminKubeconfig, t.TempDir())
}
