//go:build kernels

package e2e

import (
	"testing"

	"github.com/sluice/sluice/test/lab"
)

// kube-proxy deletes the nftables plane's table as it starts, but leaves the rules of iptables until it has its own.
func TestGuestIPVSRollbackWithTheSourceHashHasNoGap(t *testing.T) {
	w := newIPVSWorld(t, "--ipvs-scheduler=sh")
	sticky := w.service("sticky", ready(w.a1, w.b1), affinity(3600), askForScheduler("random"))
	w.addClientRanges()
	w.startSluice("--ipvs-drain-limit=1s")
	w.awaitDrained()
	w.expectRulesIn(string(lab.NFT))
	for _, clients := range []throng{{w.world, clusterIP(w.web), 30}, {w.world, clusterIP(sticky), 300}} {
		clients.expectStillAt(clients.visit(), "at their second visit")
	}
	w.connects.run()

	w.startUpstream()
	w.connects.expectOnly(lab.Served)
	w.expectChangesFollowed()
}
