//go:build kernels

package e2e

import (
	"testing"
	"time"

	"github.com/sluice/sluice/test/lab"
)

// It proves the rows themselves right.
func TestGuestKubeProxyDoesTheRowsOfTheIPVSMode(t *testing.T) {
	binary, err := upstreamBinary()
	if err != nil {
		t.Fatal(err)
	}
	for name, row := range ipvsRows {
		t.Run(name, func(t *testing.T) {
			w := &ipvsWorld{world: newWorld(t, binary, lab.NFT)}
			_, err := w.a.Run("modprobe", "-a", "ip_vs", "ip_vs_rr", "ip_vs_sh", "dummy")
			w.must(err)
			row(modeWorld{world: w.world, wait: 10 * time.Second, run: func(flags ...string) {
				w.flags = append([]string{ipvsMode}, flags...)
				w.startUpstream()
			}})
		})
	}
}
