package iptrestore

import (
	"bytes"
	"context"
	"strings"
)

// CountedChain is a chain with its counters.
type CountedChain struct {
	Rules []CountedRule
	// Policy has a built-in chain's policy as its Rule, such as "DROP". It is zero for other chains.
	Policy CountedRule
}

// CountedTable returns all chains of a table. It takes no lock and creates no table.
func (k *Kernel) CountedTable(ctx context.Context, table string) (map[string]CountedChain, error) {
	if names, err := k.Chains(ctx, table); err != nil || len(names) == 0 {
		return nil, err
	}
	var saved bytes.Buffer
	save := command{path: k.save, args: []string{"-t", table, "--counters"}, stdout: &saved, timeout: readTimeout}
	if _, err := save.run(ctx); err != nil {
		return nil, err
	}
	l := newListing(func(string) bool { return true })
	_, _ = l.Write(saved.Bytes()) // It never fails.
	chains := map[string]CountedChain{}
	for name, rules := range l.result() {
		var chain CountedChain
		for _, rule := range rules {
			chain.Rules = append(chain.Rules, parseCounted(rule))
		}
		chains[name] = chain
	}
	for line := range strings.Lines(saved.String()) {
		if words := strings.Fields(line); line[0] == ':' && len(words) == 3 && words[1] != "-" {
			name := words[0][1:]
			chains[name] = CountedChain{chains[name].Rules, parseCounted(words[2] + words[1])}
		}
	}
	return chains, nil
}
