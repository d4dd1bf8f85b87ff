package proxier

import (
	"io"
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/ask/explain"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Render writes the iptables-restore input that a node with these objects would
// load into an empty kernel that has every feature. It needs no privileges. The
// node's addresses are taken from the Node.
func Render(w io.Writer, config Config, u *Update, family iptrestore.Family) error {
	s, store, err := offline(config, u)
	if err != nil {
		return err
	}
	r := s.renderFamily(store, family).Rules
	return iptrestore.Render(w, r.Chains(), rules.Jumps(r.Options()))
}

// ExplainOffline is Proxier.Explain for the rules that Render writes.
func ExplainOffline(config Config, u *Update, q Query) (Explanation, error) {
	s, store, err := offline(config, u)
	if err != nil {
		return Explanation{}, err
	}
	node := explain.Node{Entry: store.Entry, InterfaceTo: func(addr netip.Addr) string {
		// No routes to ask: take the Node's pod CIDRs to be behind the pods' interface.
		if n := store.Node(); n != nil && model.Covers(n.PodCIDRs, addr) {
			return s.podInterface
		}
		return ""
	}}
	for _, family := range host.Families {
		node.Families = append(node.Families, s.renderFamily(store, family))
	}
	answer, err := node.Explain(q)
	if err == nil {
		explain.Suggest(&answer, func() []string { return nameStrings(slices.Collect(store.Names())) })
	}
	return answer, err
}

func offline(config Config, u *Update) (*settings, *model.Store, error) {
	store := model.NewStore()
	store.Apply(u)
	s, err := newSettings(config)
	return s, store, err
}

func (s *settings) renderFamily(store *model.Store, family iptrestore.Family) explain.Family {
	addresses := []netip.Addr{localhost, netip.IPv6Loopback()}
	if node := store.Node(); node != nil {
		addresses = append(addresses, node.IPs...)
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	around := s.surround(s.baseOptions(family), store.Node(), model.AddrsOf(addresses, family))
	r := rules.New(around.options, around.nodePorts)
	for name := range store.Names() {
		r.Set(name, rules.Even(s.resolve(store.Entry(name), around.viewpoint, nil)))
	}
	r.Flush()
	return explain.Family{
		Name: string(family), Rules: r, Viewpoint: around.viewpoint, Addresses: around.addresses, NodePorts: around.nodePorts,
		Ejected: func(model.Name) model.Ejected { return nil },
		Notes:   func(model.Name) []string { return nil },
	}
}
