package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/daemon/logrunner"
	"github.com/sluice/sluice/internal/host/nstest"
	"github.com/sluice/sluice/test/lab"
)

// Under one of the product's names, the test binary is the product.
func TestMain(m *testing.M) {
	name := filepath.Base(os.Args[0])
	if name == "kube-proxy" || name == logrunner.Name || plainIPTables.MatchString(name) {
		main()
	}
	nstest.Main(m)
}

// installed returns a command that runs main through a link of that name.
func installed(t *testing.T, name string, args ...string) *exec.Cmd {
	link := filepath.Join(t.TempDir(), name)
	self, err := os.Executable()
	if err := errors.Join(err, os.Symlink(self, link)); err != nil {
		t.Fatal(err)
	}
	return exec.CommandContext(t.Context(), link, args...)
}

func invoke(t *testing.T, args ...string) (stdout, stderr string, code int) {
	t.Helper()
	var out, errOut strings.Builder
	cmd := installed(t, "kube-proxy", args...)
	cmd.Stdout, cmd.Stderr = &out, &errOut
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

func TestRootCommandLine(t *testing.T) {
	for _, c := range []struct {
		args string
		code int
		want string
	}{
		{"--version", 0, "Sluice v"},
		{"--version=raw", 0, "Platform: linux/"},
		{"--version=maybe", 1, "must be true, false, raw"},
		{"--help", 0, "SLUICE_MANIFESTS"},
		{"status --help", 0, "sluice status [flags]"},
		{"completion bash", 0, "__start_sluice"},
		{"__complete --nodeport-hold r", 0, "reserve"},
		{"--write-config-to=/dev/stdout --oom_score_adj=5", 0, "oomScoreAdj: 5"},
		{"--write-config-to=/absent/file", 1, "/absent/file"},
		{"--proxy-mode=userspace", 1, "iptables, nftables, ipvs"},
		{"--no-such-flag", 1, "unknown flag: --no-such-flag"},
		{"statsu", 1, "did you mean status?"},
		{"version", 1, "did you mean --version?"},
		{"--masquerade-all true", 1, "--flag=true"},
	} {
		// Should a case start the proxy by mistake, the machine's conntrack limit must stay.
		args := strings.Fields(c.args)
		if strings.HasPrefix(c.args, "--") {
			args = append(args, "--conntrack-max-per-core=0")
		}
		stdout, stderr, code := invoke(t, args...)
		if c.code != 0 {
			stdout = stderr
		}
		if code != c.code || !strings.Contains(stdout, c.want) {
			t.Errorf("%s: status %d, want %d and %q in:\n%s", c.args, code, c.code, c.want, stdout)
		}
	}
}

func TestDaemonUnderGoRunnerLogsJSONAndLeavesItsRules(t *testing.T) {
	logFile := filepath.Join(t.TempDir(), "log")
	cmd := installed(t, logrunner.Name, "--log-file="+logFile, installed(t, "kube-proxy").Path,
		"--manifests="+t.TempDir(),
		"--conntrack-max-per-core=0", "--iptables-backend=nft", "--logging-format=json", "--feature-gates=Novel=true",
		"")
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	err := lab.Eventually(t.Context(), time.Minute, func() error {
		response, err := http.Get("http://127.0.0.1:10256/readyz")
		if err == nil && response.Body.Close() == nil && response.StatusCode != http.StatusOK {
			return fmt.Errorf("/readyz: %s", response.Status)
		}
		return err
	})
	err = errors.Join(err, cmd.Process.Signal(syscall.SIGTERM), cmd.Wait())
	log, _ := os.ReadFile(logFile)
	if err != nil || !strings.Contains(string(log), "Novel") {
		t.Fatalf("%v; want a clean exit, and a warning about the gate in:\n%s", err, log)
	}
	for line := range strings.Lines(string(log)) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}

	hasRules := func() bool { return exec.Command("iptables-nft", "-t", "nat", "-S", "KUBE-SERVICES").Run() == nil }
	if !hasRules() {
		t.Error("the rules went with the process")
	}
	if _, stderr, code := invoke(t, "--cleanup"); code != 0 || hasRules() {
		t.Errorf("--cleanup: status %d, rules left: %v\n%s", code, hasRules(), stderr)
	}
}
