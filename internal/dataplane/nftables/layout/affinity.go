package layout

import (
	"hash/fnv"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// pin says where a Service's clients are remembered: in a map that packets
// fill, from the client and a number for the Service to a pod's address.
//
// An entry counts only while that address is a member of the frontend, which
// takes a second look-up by the result of the first. nft has no variables, so
// the address is parked in the packet's destination, where DNAT would put it
// anyway. An endpoint that leaves thus loses its clients at once, and no entry
// has to be found and deleted.
type pin struct {
	clients *Set
	id      uint32
	timeout time.Duration
}

func (l *Layout) pinOf(claim plan.Claim) *pin {
	h := fnv.New64a()
	_, _ = h.Write([]byte(claim.Service.Name.String() + "/" + portGroup(claim))) // It cannot fail.
	sum := h.Sum64()
	return &pin{l.clients[sum%clientShards], uint32(sum >> 32), time.Duration(claim.Service.AffinitySeconds) * time.Second}
}

// portGroup names the first port that shares a pod with this one. Ports that are
// served by different pods are remembered apart, or each would undo the other's choice.
func portGroup(claim plan.Claim) string {
	for i := range claim.Ports {
		if other := &claim.Ports[i]; other == claim.Port || shareAddress(other.Serving, claim.Port.Serving) {
			return other.Name + "/" + other.Protocol.String()
		}
	}
	return ""
}

func shareAddress(a, b []netip.AddrPort) bool {
	return slices.ContainsFunc(a, func(e netip.AddrPort) bool {
		_, found := slices.BinarySearchFunc(b, e, func(x, y netip.AddrPort) int { return x.Addr().Compare(y.Addr()) })
		return found
	})
}

func (p *picker) clientKey() ruleset.Tuple {
	return ruleset.Tuple{p.layout.ip.Source, ruleset.Constant(p.pin.id)}
}

// recallRules sends a known client to its pod, or forgets a pod that has left.
func (p *picker) recallRules() []ruleset.Rule {
	ip, clients := p.layout.ip, &p.pin.clients.Set
	recall := ip.Readdress(p.clientKey(), clients)
	return []ruleset.Rule{
		ruleset.Join(recall, ruleset.Jump(p.bind.Name)),
		ruleset.Join(recall, ruleset.Forget(clients, p.clientKey(), ip.Destination)),
	}
}

// bindRules sends the connection to the parked address, if that is a member.
// The second rule serves a client for which the map has no room.
func (p *picker) bindRules() []ruleset.Rule {
	ip := p.layout.ip
	send := ip.DNAT(p.sets.originalKey.With(ruleset.Constant(p.list), ip.Destination), &p.shard.members.Set)
	return []ruleset.Rule{ruleset.Join(ruleset.Remember(&p.pin.clients.Set, p.clientKey(), ip.Destination, p.pin.timeout), send), send}
}

// Pinner returns a function for the entry that keeps a client of a Service's port on a pod.
func (l *Layout) Pinner(r *model.Resolved, port *model.Port) func(client, pod netip.Addr) (*Set, ruleset.Element) {
	pin := l.pinOf(plan.Claim{Resolved: r, Port: port})
	return func(client, pod netip.Addr) (*Set, ruleset.Element) {
		return pin.clients, ruleset.Element{Key: string(ruleset.Bytes{}.Addr(client).Number(pin.id)), Value: string(ruleset.Bytes{}.Addr(pod))}
	}
}
