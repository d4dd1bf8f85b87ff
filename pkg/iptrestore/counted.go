package iptrestore

import "context"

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
	l := newListing(func(string) bool { return true })
	save := command{path: k.save, args: []string{"-t", table, "--counters"}, stdout: l, timeout: readTimeout}
	if _, err := save.run(ctx); err != nil {
		return nil, err
	}
	chains := map[string]CountedChain{}
	for name, rules := range l.result() {
		chain := CountedChain{Policy: parseCounted(l.policies[name])}
		for _, rule := range rules {
			chain.Rules = append(chain.Rules, parseCounted(rule))
		}
		chains[name] = chain
	}
	return chains, nil
}
