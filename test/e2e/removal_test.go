package e2e

import (
	"testing"
)

// The period is far longer than the scenario's patience, so a removal that
// waited for it would fail.
func TestARemovalDoesNotWaitForTheMinSyncPeriod(t *testing.T) {
	sluiceScenario(t, func(w *world) {
		shrunk, replaced := w.service("shrunk", ready(w.a1, w.b1)), w.service("replaced", ready(w.a1))
		emptied, deleted := w.service("emptied", ready(w.a1, w.b1)), w.service("deleted", ready(w.a1))
		w.start("--iptables-sync-period=2h", "--iptables-min-sync-period=1h")
		w.await(w.client, clusterIP(deleted), servedBy(w.a1))

		w.setEndpoints(shrunk, w.b1.Endpoint)
		w.await(w.client, clusterIP(shrunk), servedBy(w.b1))
		w.setEndpoints(replaced, w.b2.Endpoint)
		w.await(w.client, clusterIP(replaced), servedBy(w.b2))
		w.setEndpoints(emptied)
		w.await(w.client, clusterIP(emptied), refused)
		w.remove(deleted)
		w.await(w.client, clusterIP(deleted), unserved)
	})
}
