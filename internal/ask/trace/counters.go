package trace

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// iptables-legacy can trace a packet only by a rule and a sysctl that would outlast a killed command. So there, and
// where the kernel is too old for the trace's table, the rules that end a connection are found by their counters.

// maxSuspects bounds the rules that are named for one connection.
const maxSuspects = 5

// counted is a rule or a policy that drops, refuses or untracks.
type counted struct {
	result.TraceRule
	causes  result.TraceVerdict
	packets uint64
}

func backendName(backend iptrestore.Backend) string { return "iptables-" + string(backend) }

func readCounters(ctx context.Context, family ipfamily.Family, backends []iptrestore.Backend) ([]counted, error) {
	var all []counted
	for _, backend := range backends {
		kernel, err := iptrestore.Open(ctx, backend, family)
		for _, table := range []string{"raw", "mangle", "filter"} {
			var chains map[string]iptrestore.CountedChain
			if err == nil {
				chains, err = kernel.CountedTable(ctx, table)
			}
			for name, chain := range chains {
				all = append(all, countedIn(result.TraceRule{Backend: backendName(backend), Table: table, Chain: name},
					chain)...)
			}
		}
		if err != nil && !errors.Is(err, iptrestore.ErrUnsupported) {
			return nil, err
		}
	}
	return all, nil
}

func countedIn(name result.TraceRule, chain iptrestore.CountedChain) (found []counted) {
	for i, rule := range chain.Rules {
		if verdict := causedBy(rule.Rule); verdict != "" {
			c := counted{name, verdict, rule.Packets}
			c.Index, c.Text = i+1, rule.Rule
			found = append(found, c)
		}
	}
	if chain.Policy.Rule == "DROP" {
		name.Policy = true
		found = append(found, counted{name, result.Dropped, chain.Policy.Packets})
	}
	return found
}

func causedBy(rule string) result.TraceVerdict {
	words := iptrestore.SplitRule(rule)
	switch target, _ := option(words, "-j"); {
	case target == "DROP", target == "NFQUEUE":
		return result.Dropped
	case target == "REJECT":
		return result.Refused
	case target == "NOTRACK", target == "CT" && slices.Contains(words, "--notrack"):
		return result.Untracked
	}
	return ""
}

// option returns the value of a rule's option, or "".
func option(words []string, name string) (value string, negated bool) {
	i := slices.Index(words, name)
	if i < 0 || i+1 == len(words) {
		return "", false
	}
	return words[i+1], i > 0 && words[i-1] == "!"
}

// risen returns the rules that have counted packets between two readings, the busiest
// first. It knows a rule by its text, since others may have shifted it.
func risen(before, after []counted) (rules []counted) {
	key := func(c counted) result.TraceRule {
		c.Index = 0
		return c.TraceRule
	}
	had := map[result.TraceRule]uint64{}
	for _, c := range before {
		had[key(c)] = max(had[key(c)], c.packets)
	}
	for _, c := range after {
		if old := had[key(c)]; old <= c.packets { // Otherwise the rule has been written anew.
			c.packets -= old
		}
		if c.packets > 0 {
			rules = append(rules, c)
		}
	}
	slices.SortFunc(rules, func(a, b counted) int {
		return cmp.Or(cmp.Compare(b.packets, a.packets), cmp.Compare(a.Chain, b.Chain), cmp.Compare(a.Index, b.Index))
	})
	return rules
}

// suspects returns the rules that cause a verdict, and can match one of the forms that a packet may have had.
func suspects(rules []counted, verdict result.TraceVerdict, forms []tap.Flow) (found []result.TraceRule) {
	for _, rule := range rules {
		words := iptrestore.SplitRule(rule.Text)
		fits := func(f tap.Flow) bool { return canMatch(words, f) }
		if rule.causes == verdict && len(found) < maxSuspects && slices.ContainsFunc(forms, fits) {
			found = append(found, rule.TraceRule)
		}
	}
	return found
}

// canMatch goes by a rule's addresses, protocol and single destination port, and takes all else to match.
func canMatch(words []string, f tap.Flow) bool {
	if state, negated := option(words, "--ctstate"); state == "INVALID" && !negated {
		return false // No first packet is.
	}
	for name, addr := range map[string]netip.Addr{"-s": f.From.Addr(), "-d": f.To.Addr()} {
		value, negated := option(words, name)
		if prefix, err := netip.ParsePrefix(value); err == nil && prefix.Contains(addr) == negated {
			return false
		}
	}
	value, negated := option(words, "--dport")
	if port, err := strconv.Atoi(value); err == nil && (port == int(f.To.Port())) == negated {
		return false
	}
	value, negated = option(words, "-p")
	return value == "" || strings.EqualFold(value, protocolNames[f.Protocol]) != negated
}
