package doctor

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/pkg/report"
)

func TestARollbackFromAnotherPlaneThanTheModesIsWarnedOf(t *testing.T) {
	for setting, want := range map[[2]string]Result{
		{"iptables", "iptables"}: Pass, {"ipvs", "iptables"}: Pass, {"nftables", "nftables"}: Pass,
		{"iptables", "nftables"}: Warn, {"ipvs", "nftables"}: Warn, {"nftables", "iptables"}: Warn,
	} {
		mode, plane := setting[0], setting[1]
		status := &report.Status{Dataplane: plane}
		e := &exam{settings: settings{mode: mode, nftables: plane == "nftables", status: status}}
		if got, err := checkRollback(t.Context(), e); err != nil || got.Result != want {
			t.Errorf("mode %s on %s: got %+v, %v; want %s", mode, plane, got, err, want)
		}
	}
}

// In the image, kube-proxy is a link to sluice.
func TestSluiceUnderKubeProxysNameIsCalledSluice(t *testing.T) {
	forgetCredentials(t)
	dir, proxy := t.TempDir(), standIn(t, "kube-proxy")
	must(t, exec.Command("cp", proxy.Path, filepath.Join(dir, "sluice")).Run())
	proxy.Path = filepath.Join(dir, "kube-proxy")
	must(t, os.Symlink("sluice", proxy.Path))
	start(t, proxy)
	want := fmt.Sprintf("sluice (pid %d)", proxy.Process.Pid)
	if got := discoverSettings(t.Context(), Overrides{}).origin; got != want {
		t.Errorf("the settings are from %s, want %s", got, want)
	}
}
