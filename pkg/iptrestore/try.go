package iptrestore

import (
	"context"
	"maps"
	"slices"
)

// Try reports whether the kernel accepts the rules of chains, without changing
// what happens to any packet: it writes them to a helper chain that nothing
// jumps to, which Collect removes. Only a real commit can tell, since
// iptables-restore --test does not ask the kernel. The error's Cause is
// CauseRejected if the answer is no.
func (w *Writer) Try(ctx context.Context, chains map[Chain][]string) error {
	return w.inSession(ctx, func(s *session) error {
		for _, table := range w.tables {
			if err := s.try(ctx, table, chains); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *session) try(ctx context.Context, table string, chains map[Chain][]string) error {
	var rules []string
	for _, chain := range slices.SortedFunc(maps.Keys(chains), compareChains) {
		if chain.Table != table {
			continue
		}
		for _, rule := range chains[chain] {
			// The chains that these rules jump to may not exist yet.
			if matches, target := jumpTarget(rule); s.config.Owns(Chain{table, target}) {
				rule = matches + "-j RETURN"
			}
			rules = append(rules, rule)
		}
	}
	if err := checkRules(rules); err != nil || len(rules) == 0 {
		return err
	}
	helper, ok := s.tryChains[table]
	if !ok || !s.garbage.all[helper] {
		var err error
		helper, err = s.helperChain(table)
		if err != nil {
			return err
		}
		s.tryChains[table] = helper
	}
	err := s.runTrial(ctx, step{chain: helper, action: replace, rules: rules})
	if CauseOf(err) == CauseRejected {
		delete(s.unread, table) // A refused commit has changed nothing.
	}
	return err
}
