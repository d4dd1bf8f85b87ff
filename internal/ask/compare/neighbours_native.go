package compare

import (
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// This file is the search of neighbours in nftables. It reads no matches, and takes
// a base chain to lead to every regular chain of its table.

var hookNames = map[uint32]string{
	unix.NF_INET_PRE_ROUTING: "PREROUTING", unix.NF_INET_LOCAL_IN: "INPUT",
	unix.NF_INET_FORWARD: "FORWARD", unix.NF_INET_LOCAL_OUT: "OUTPUT",
}

const (
	// natPriority is where iptables and kube-proxy's nftables mode translate.
	natPriority = -100
	// statusDNAT is the bit of "ct status dnat".
	statusDNAT = 1 << 5
)

// findNative leaves out the chains of the search's table that iptables has read.
func findNative(family ipfamily.Family, s search, read map[string][]string) (found []string, _ error) {
	all, err := nfnetlink.Chains()
	if err != nil {
		return nil, err
	}
	bases, regular := map[nfnetlink.Table][]nfnetlink.Attrs{}, map[nfnetlink.Table][]string{}
	for _, reply := range all {
		chain := reply.Attrs
		table := nfnetlink.Table{Protocol: reply.Protocol, Name: chain.Name(unix.NFTA_CHAIN_TABLE)}
		name := chain.Name(unix.NFTA_CHAIN_NAME)
		_, known := read[name]
		switch own := table.Protocol == nfnetlink.Protocol(family); {
		case !own && table.Protocol != unix.NFPROTO_INET:
		case own && (table.Name == nftTable || proxysChain.MatchString(name) || table.Name == s.table && known):
		case chain.Get(unix.NFTA_CHAIN_HOOK) == nil:
			regular[table] = append(regular[table], name)
		case s.startsAt(chain):
			bases[table] = append(bases[table], chain)
		}
	}
	for table, chains := range bases {
		for _, chain := range chains {
			acts, err := s.acts(table, chain, regular[table])
			if err != nil {
				return nil, fmt.Errorf("read the nftables table %q: %w", table.Name, err)
			}
			if acts {
				found = append(found,
					fmt.Sprintf("nftables: chain %q of table %q", chain.Name(unix.NFTA_CHAIN_NAME), table.Name))
			}
		}
	}
	return found, nil
}

func hookOf(base nfnetlink.Attrs) string {
	return hookNames[base.Get(unix.NFTA_CHAIN_HOOK).Uint32(unix.NFTA_HOOK_HOOKNUM)]
}

// startsAt reports whether the search covers a base chain. A nat chain of another
// priority keeps its place before or after the proxy's.
func (s search) startsAt(base nfnetlink.Attrs) bool {
	priority := int32(base.Get(unix.NFTA_CHAIN_HOOK).Uint32(unix.NFTA_HOOK_PRIORITY))
	return slices.Contains(s.hooks, hookOf(base)) &&
		(s.table != rules.NAT || base.Name(unix.NFTA_CHAIN_TYPE) == "nat" && priority == natPriority)
}

// acts reports whether a base chain may do what the search looks for.
func (s search) acts(t nfnetlink.Table, base nfnetlink.Attrs, regular []string) (bool, error) {
	own, err := t.Rules(base.Name(unix.NFTA_CHAIN_NAME))
	if err != nil {
		return false, err
	}
	// Firewalls let translated connections through, most after they have dropped invalid packets.
	if hookOf(base) == "FORWARD" && slices.ContainsFunc(own, acceptsTranslated) {
		return false, nil
	}
	if s.policies && base.Uint32(unix.NFTA_CHAIN_POLICY) == nfDrop || slices.ContainsFunc(own, s.isIn) {
		return true, nil
	}
	if len(own) == 0 {
		return false, nil
	}
	for _, name := range regular {
		if below, err := t.Rules(name); err != nil || slices.ContainsFunc(below, s.isIn) {
			return err == nil, err
		}
	}
	return false, nil
}

func (s search) isIn(rule nftRule) bool {
	for _, e := range rule.All() {
		if s.expression(e.Name(unix.NFTA_EXPR_NAME), e.Get(unix.NFTA_EXPR_DATA)) {
			return true
		}
	}
	return false
}

func isVerdict(name string, data nfnetlink.Attrs, code uint32) bool {
	verdict := data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
	return name == "immediate" && verdict != nil && verdict.Uint32(unix.NFTA_VERDICT_CODE) == code
}

// acceptsTranslated tells the rule "ct status dnat accept".
func acceptsTranslated(rule nftRule) bool {
	steps := 0
	for _, e := range rule.All() {
		name, data := e.Name(unix.NFTA_EXPR_NAME), e.Get(unix.NFTA_EXPR_DATA)
		mask := data.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE)
		switch {
		case name == "counter":
		case name == "ct" && data.Uint32(unix.NFTA_CT_KEY) == unix.NFT_CT_STATUS,
			name == "bitwise" && len(mask) == 4 && binary.NativeEndian.Uint32(mask)&statusDNAT != 0,
			name == "cmp" && data.Uint32(unix.NFTA_CMP_OP) == unix.NFT_CMP_NEQ,
			isVerdict(name, data, nfAccept):
			steps++
		default:
			return false
		}
	}
	return steps == 4
}
