//go:build kernels

package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/test/lab"
)

// It is TestDifferentialNodes for the ipvs mode. A node takes minutes in a guest,
// so the planes and backends take turns. To try other seeds:
//
//	hack/guest.sh --api 6.1 -tags kernels ./test/e2e -v -run GuestDifferential -args -nodes=5-8
func TestGuestDifferentialNodes(t *testing.T) {
	turns := []lab.Backend{lab.NFT, lab.NFTables, lab.Legacy, lab.NFTables}
	for _, seed := range nodeSeeds(t) {
		backend := turns[seed%uint64(len(turns))]
		t.Run(fmt.Sprintf("%s/%d", backend, seed), func(t *testing.T) {
			// Only the machine's own root may use IPVS.
			node := slices.DeleteFunc(nodeOf(seed), func(v variation) bool { return v.name == rootless })
			twins := newTwins(t, pairing{plan.ModeIPVS, backend}, node)
			_, err := twins.a.Run("modprobe", "-a", "ip_vs", "ip_vs_rr", "dummy")
			twins.must(err)
			// A guest is slow, and round-robin shows every endpoint in few requests.
			twins.impatience, twins.batch = 700*time.Millisecond, 4
			twins.playNode(seed)
		})
	}
}
