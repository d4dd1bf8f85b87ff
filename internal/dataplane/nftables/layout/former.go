package layout

import (
	"fmt"
	"hash/fnv"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// addFormerSets adds the maps in which earlier releases kept each frontend's
// endpoints. No plan uses them. They are known so that an upgrade can read them.
func (l *Layout) addFormerSets() {
	endpoint := ruleset.Tuple{l.ip.Destination, ruleset.Port}
	add := func(prefix string, frontend ruleset.Tuple, shards int) {
		slot := frontend.With(ruleset.Constant(0))
		member := slot.With(l.ip.Destination)
		for i := range shards {
			l.add(Data, ruleset.Set{Name: fmt.Sprint(prefix, "endpoints-", i), Key: slot, Data: endpoint})
			l.add(Data, ruleset.Set{Name: fmt.Sprint(prefix, "members-", i), Key: member, Data: endpoint})
		}
	}
	add("", l.addresses.key, 128)
	add("nodeport-", l.nodePorts.key, 16)
}

// FormerClients says where earlier releases remembered the clients of a port, and of
// the later ports with the same pods: in a map from a client and this number to a pod.
func FormerClients(service model.Name, port model.ServicePort) (set string, number uint32) {
	h := fnv.New64a()
	_, _ = h.Write([]byte(service.String() + "/" + port.Name + "/" + port.Protocol.String())) // It cannot fail.
	return fmt.Sprint("clients-", h.Sum64()%128), uint32(h.Sum64() >> 32)
}
