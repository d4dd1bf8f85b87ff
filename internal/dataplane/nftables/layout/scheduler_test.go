package layout

import (
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

func TestRemovingOneOfTenHashedEndpointsMovesFewClients(t *testing.T) {
	const clients = 10_000
	random := rand.New(rand.NewPCG(1, 2))
	landings := func(endpoints []netip.AddrPort) (landed []netip.AddrPort) {
		s := schedule{model.SourceHash, endpoints}
		filled, draws := maps.Collect(s.slots()), s.draws()
		for i := range clients {
			client := netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)})
			for _, d := range draws {
				if e, ok := filled[ruleset.HashOf(client, d.seed, d.modulus, d.offset)]; ok {
					landed = append(landed, endpoints[e])
					break
				}
			}
		}
		return landed
	}
	for range 50 {
		var endpoints []netip.AddrPort
		for i := range 10 {
			endpoints = append(endpoints,
				netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, byte(i), byte(random.Uint32())}), 80))
		}
		before := landings(endpoints)
		for gone := range endpoints {
			moved := 0
			for i, e := range landings(slices.Delete(slices.Clone(endpoints), gone, gone+1)) {
				if e != before[i] {
					moved++
				}
			}
			if moved == 0 || moved > clients*15/100 {
				t.Errorf("%d of %d clients move when %v leaves %v", moved, clients, endpoints[gone], endpoints)
			}
		}
	}
}
