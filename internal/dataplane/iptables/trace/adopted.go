package trace

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Frontends returns the frontends of the nat table, in this proxy's layout or
// in kube-proxy's, each with the chain that it leads to.
func Frontends(chains Chains) map[rules.Frontend]string {
	found := map[rules.Frontend]string{}
	for _, root := range []string{rules.Services, rules.NodePorts} {
		visit(chains, root, map[string]bool{}, func(r rule) bool {
			if r.port == 0 || r.protocol == 0 {
				return strings.HasPrefix(r.target, rules.TreePrefix)
			}
			if r.destination.IsValid() == (root == rules.Services) {
				found[rules.Frontend{Addr: r.destination, Port: r.port, Protocol: r.protocol}] = r.target
			}
			return false
		})
	}
	return found
}

// Endpoints returns the destinations that a nat chain can lead to, sorted.
func Endpoints(chains Chains, chain string) []netip.AddrPort {
	var found []netip.AddrPort
	visit(chains, chain, map[string]bool{}, func(r rule) bool {
		if r.endpoint.IsValid() {
			found = append(found, r.endpoint)
		}
		return true
	})
	slices.SortFunc(found, netip.AddrPort.Compare)
	return slices.Compact(found)
}

// visit calls enter with each rule that parses, and follows its jump if told to.
func visit(chains Chains, chain string, seen map[string]bool, enter func(rule) bool) {
	texts, exists := chains(iptrestore.Chain{Table: rules.NAT, Name: chain})
	if !exists || seen[chain] {
		return
	}
	seen[chain] = true
	for _, text := range texts {
		if r, err := parse(text); err == nil && enter(r) {
			visit(chains, r.target, seen, enter)
		}
	}
}
