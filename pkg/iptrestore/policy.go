package iptrestore

import "context"

// Policies returns the policy of each built-in chain of a table, such as "DROP". It
// takes no lock and creates no table.
func (k *Kernel) Policies(ctx context.Context, table string) (map[string]string, error) {
	chains, err := k.CountedTable(ctx, table)
	policies := map[string]string{}
	for name, chain := range chains {
		if chain.Policy.Rule != "" {
			policies[name] = chain.Policy.Rule
		}
	}
	return policies, err
}
