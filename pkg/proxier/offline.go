package proxier

import (
	"context"
	"io"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Render writes the input of iptables-restore, or of nft, that a node with these
// objects would load into an empty kernel that has every feature. It needs no privileges. The
// node's addresses are taken from the Node.
func Render(w io.Writer, config Config, u *Update, family ipfamily.Family) error {
	s, objects, err := offline(config, u)
	if err != nil {
		return err
	}
	return planes.Offline(s.choice()).Preview(s.planner.Plan(objects, family, addressesOf(objects.Node()))).Render(w)
}

// ExplainOffline is Proxier.Explain for the rules that Render writes.
func ExplainOffline(config Config, u *Update, q Query) (Explanation, error) {
	s, objects, err := offline(config, u)
	if err != nil {
		return Explanation{}, err
	}
	node := explain.Node{Objects: objects, InterfaceTo: func(addr netip.Addr) string {
		// No routes to ask: take the Node's pod CIDRs to be behind the pods' interface.
		if n := objects.Node(); n != nil && model.Covers(n.PodCIDRs, addr) {
			return s.planner.PodInterface
		}
		return ""
	}}
	for _, family := range ipfamily.All() {
		p := s.planner.Plan(objects, family, addressesOf(objects.Node()))
		node.Families = append(node.Families, explain.Family{
			Plan: p, Rules: planes.Offline(s.choice()).Preview(p),
			Notes: func(name model.Name) []string { return s.schedulerNotes(objects.Entry(name)) },
		})
	}
	return node.Explain(context.Background(), q)
}

func offline(config Config, u *Update) (*settings, model.Snapshot, error) {
	store := model.NewStore()
	store.Apply(u.model())
	s, err := newSettings(config)
	return s, store.Snapshot, err
}

// addressesOf returns the addresses that a Node, which may be nil, must have.
func addressesOf(node *model.Node) []netip.Addr {
	addresses := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	if node != nil {
		addresses = append(addresses, node.IPs...)
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}
