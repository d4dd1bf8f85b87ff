package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// When a cluster changes its proxy mode, Gardener's init container cleans up
// with the old mode on the command line and the new one in the file.
func TestCleanupTakesAnyProxyMode(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		port := nodePort(w.a, w.service("web", ready(w.b1), asNodePort))
		for _, modes := range []struct{ old, inFile string }{
			{"iptables", "ipvs"}, {"ipvs", "nftables"}, {"nftables", "iptables"}, {"userspace", ""},
		} {
			w.must(w.start().Stop())
			w.expect(w.outside, port, masqueradedTo(w.b1))

			modeFile, script := filepath.Join(w.TempDir(), "mode"), `"$0" --v=2 --cleanup --proxy-mode="$(cat "$1")"`
			w.must(os.WriteFile(modeFile, []byte(modes.old+"\n"), 0o600))
			if modes.inFile != "" {
				config := filepath.Join(w.TempDir(), "config.yaml")
				w.save(config, strings.Replace(fmt.Sprintf(kindConfig, "/absent", lab.ClusterCIDR), `mode: ""`,
					"mode: "+modes.inFile, 1))
				script += " --config=" + config
			}
			_, err := w.a.Run("sh", "-e", "-c", script, w.binary, modeFile)
			w.must(err)
			w.expect(w.outside, port, closedPort)
		}
	})
}
