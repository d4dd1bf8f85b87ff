//go:build kernels

// Package arm64 runs the arm64 build under qemu's user-mode emulator.
package arm64

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/test/lab"
)

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return string(out)
}

func TestTheArm64BuildRendersWhatTheNativeOneDoes(t *testing.T) {
	native, err := lab.ProxyBinary(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	foreign := filepath.Join(t.TempDir(), "sluice")
	build := exec.Command("go", "build", "-o", foreign, "../../../cmd/sluice")
	build.Env = append(os.Environ(), "GOARCH=arm64", "CGO_ENABLED=0")
	output(t, build)
	emulated := func(args ...string) string {
		return output(t, exec.Command("qemu-aarch64", append([]string{foreign}, args...)...))
	}

	if got := emulated("--version=raw"); !strings.Contains(got, "linux/arm64") {
		t.Errorf("--version=raw printed %q, want the platform linux/arm64", got)
	}
	render := []string{"render", "-f", "../../../examples", "--hostname-override=demo", "--cluster-cidr=10.244.0.0/16"}
	got := emulated(render...)
	if !strings.Contains(got, "DNAT") {
		t.Errorf("render printed no DNAT rule:\n%s", got)
	}
	if diff := cmp.Diff(output(t, exec.Command(native, render...)), got); diff != "" {
		t.Errorf("the rules differ (-native +arm64):\n%s", diff)
	}
}
