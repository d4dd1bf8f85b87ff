package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/ask/doctor"
)

// onFreshNode runs a script in a network namespace of its own, with no
// credentials, where $0 is the product.
func onFreshNode(t *testing.T, script string) (output string, code int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "unshare", "--net", "sh", "-c", script, installed(t, "kube-proxy").Path)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+filepath.Join(t.TempDir(), "none"), "KUBERNETES_SERVICE_HOST=")
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

func TestDoctorExitStatus(t *testing.T) {
	const forwardOn, forwardOff = "echo 1 >/proc/sys/net/ipv4/ip_forward; ", "echo 0 >/proc/sys/net/ipv4/ip_forward; "
	for _, c := range []struct {
		script string
		code   int
		want   string
	}{
		{forwardOn + "$0 doctor forwarding backend", 0, "2 passed, 0 warned, 0 failed, 0 could not check"},
		{forwardOff + "$0 doctor", 1, "sysctl -w net.ipv4.ip_forward=1"},
		{forwardOn + "$0 doctor", 3, "no API server is known"},
		{"$0 doctor forwardnig", 2, `no check "forwardnig"; the checks are other-proxy, iptables, `},
		{"$0 doctor --kubeconfig /absent", 2, "/absent"},
		{"$0 doctor --kubeconfig /dev/null", 2, "/dev/null names no API server: it has no clusters"},
		{"$0 doctor --iptables-backend ipvs", 2, "nft, legacy or auto"},
		{"$0 doctor --timeout 0", 2, "must be positive"},
		{"$0 doctor -o yaml", 2, "text or json"},
		{"$0 __complete doctor conn", 0, "conntrack-fill"},
	} {
		if output, code := onFreshNode(t, c.script); code != c.code || !strings.Contains(output, c.want) {
			t.Errorf("%s: status %d, want %d and %q in:\n%s", c.script, code, c.code, c.want, output)
		}
	}
}

func TestDoctorChangesNothing(t *testing.T) {
	t.Setenv("XTABLES_LOCKFILE", filepath.Join(t.TempDir(), "lock"))
	output, _ := onFreshNode(t, `
		for backend in auto nft legacy; do
			$0 doctor --iptables-backend=$backend | grep -c '^pass  *leftover-rules'
		done
		cat /proc/net/ip*_tables_names 2>/dev/null; nft list ruleset; ls "${XTABLES_LOCKFILE%/*}"`)
	if output != "1\n1\n1\n" {
		t.Errorf("want three runs, and then no table and no lock file, but got:\n%s", output)
	}
}

func TestDoctorWithoutCapabilitiesPassesNoKernelCheck(t *testing.T) {
	output, code := onFreshNode(t,
		"setpriv --bounding-set=-all --inh-caps=-all $0 doctor -o json --iptables-backend=nft "+
			"kernel-matches backend leftover-rules")
	var report doctor.Report
	if err := json.Unmarshal([]byte(output), &report); err != nil || code != 3 || len(report.Checks) != 3 {
		t.Fatalf("status %d, %v:\n%s", code, err, output)
	}
	for _, outcome := range report.Checks {
		if outcome.Result != doctor.CouldNotCheck || !strings.HasPrefix(outcome.Finding, "No permission") {
			t.Errorf("got %+v", outcome)
		}
	}
}

// This is how a pod without hostPID sees a lock that is held on the node.
func TestDoctorFindsALockHeldOutsideItsPIDNamespace(t *testing.T) {
	lock, err := os.Create(filepath.Join(t.TempDir(), "lock"))
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		t.Fatal(err)
	}
	t.Setenv("XTABLES_LOCKFILE", lock.Name())
	output, code := onFreshNode(t, "unshare --pid --fork --mount-proc $0 doctor --iptables-backend=legacy xtables-lock")
	if code != 1 || !strings.Contains(output, "outside this PID namespace") {
		t.Errorf("status %d:\n%s", code, output)
	}
}
