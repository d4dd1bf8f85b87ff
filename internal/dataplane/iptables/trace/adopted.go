package trace

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Frontends returns the frontends of the nat table, in this proxy's layout or
// in kube-proxy's, each with the chain that it leads to.
func Frontends(chains Chains) map[plan.Frontend]string {
	found := map[plan.Frontend]string{}
	for _, root := range []string{rules.Services, rules.NodePorts} {
		visit(chains, root, map[string]bool{}, func(text string) bool {
			r, err := parse(text)
			if err != nil {
				return false
			}
			if r.port == 0 || r.protocol == 0 {
				return strings.HasPrefix(r.target, rules.TreePrefix)
			}
			if r.destination.IsValid() == (root == rules.Services) {
				found[plan.Frontend{Addr: r.destination, Port: r.port, Protocol: r.protocol}] = r.target
			}
			return false
		})
	}
	return found
}

// Endpoints returns the destinations that a nat chain can lead to, sorted.
func Endpoints(chains Chains, chain string) []netip.AddrPort {
	var found []netip.AddrPort
	visit(chains, chain, map[string]bool{}, func(text string) bool {
		// A start reads every endpoint's rule, which is too many for parse.
		endpoint, err := netip.ParseAddrPort(lastValue(text, "--to-destination "))
		if err == nil {
			found = append(found, endpoint)
		}
		return err != nil
	})
	slices.SortFunc(found, netip.AddrPort.Compare)
	return slices.Compact(found)
}

// visit calls enter with each rule, and follows its jump if told to.
func visit(chains Chains, chain string, seen map[string]bool, enter func(text string) bool) {
	texts, exists := chains(iptrestore.Chain{Table: rules.NAT, Name: chain})
	if !exists || seen[chain] {
		return
	}
	seen[chain] = true
	for _, text := range texts {
		if enter(text) {
			visit(chains, lastValue(text, "-j "), seen, enter)
		}
	}
}

// lastValue returns the word after an option's last use, which no comment follows.
func lastValue(text, option string) string {
	at := strings.LastIndex(text, option)
	if at < 0 {
		return ""
	}
	value, _, _ := strings.Cut(text[at+len(option):], " ")
	return value
}
