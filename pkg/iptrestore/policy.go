package iptrestore

import (
	"bytes"
	"context"
	"strings"
)

// Policies returns the policy of each built-in chain of a table, such as "DROP". It
// takes no lock and creates no table.
func (k *Kernel) Policies(ctx context.Context, table string) (map[string]string, error) {
	if names, err := k.Chains(ctx, table); err != nil || len(names) == 0 {
		return nil, err
	}
	var saved bytes.Buffer
	save := command{path: k.save, args: []string{"-t", table}, stdout: &saved, timeout: readTimeout}
	if _, err := save.run(ctx); err != nil {
		return nil, err
	}
	policies := map[string]string{}
	for line := range strings.Lines(saved.String()) {
		if words := strings.Fields(line); line[0] == ':' && len(words) > 1 && words[1] != "-" {
			policies[words[0][1:]] = words[1]
		}
	}
	return policies, nil
}
