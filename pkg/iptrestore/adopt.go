package iptrestore

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// opaqueRules stands for the contents of a chain that iptables cannot print.
var opaqueRules = []string{"# unreadable"}

// Load reads the tables whose state is not known: all at first, and those of a
// failed write. Apply does this too; calling it early saves time at start.
func (w *Writer) Load(ctx context.Context) error {
	for _, table := range w.tables {
		if !w.unread[table] {
			continue
		}
		if err := w.readTable(ctx, table); err != nil {
			return fmt.Errorf("read table %s: %w", table, err)
		}
		delete(w.unread, table)
	}
	return nil
}

// readTable compares a whole table with what is confirmed, and adopts it.
func (w *Writer) readTable(ctx context.Context, table string) error {
	outline, err := w.outline(table)
	if err != nil {
		return err
	}
	shared := w.sharedChains(table)
	s, err := w.kernel.read(ctx, table, func(name string) bool {
		return w.owns(Chain{table, name}) || slices.Contains(shared, name)
	}, false)
	if err != nil {
		return err
	}
	before := len(w.watch.found)
	for chain := range w.have {
		if _, exists := s.chains[chain.Name]; chain.Table == table && !exists {
			w.adopt(chain, nil, false)
		}
	}
	for name, rules := range s.chains {
		if s.opaque[name] {
			rules = opaqueRules
		}
		if chain := (Chain{table, name}); w.owns(chain) {
			w.adopt(chain, rules, true)
		}
	}
	if err := w.adoptJumps(ctx, table, s); err != nil {
		return err
	}
	w.markFlush(table, s, w.watch.found[before:])
	// Half as much again for parsing. Wall time would count the waits of a busy node.
	w.watch.tableRead(table, outline, s.cpu*3/2)
	return nil
}

// sharedChains returns the chains of a table that the jumps are in.
func (w *Writer) sharedChains(table string) []string {
	var names []string
	for _, j := range w.config.Jumps {
		if j.From.Table == table && !slices.Contains(names, j.From.Name) {
			names = append(names, j.From.Name)
		}
	}
	return names
}

func (c confirmed) matches(saved []string) bool {
	return slices.Equal(c.rules, saved) || c.spelling != 0 && c.spelling == digest(saved)
}

// adopt takes what the kernel has as the confirmed state of a chain.
func (w *Writer) adopt(chain Chain, saved []string, exists bool) {
	have, known := w.have[chain]
	if known && exists && have.matches(saved) {
		return
	}
	// A failed write may have changed the chain itself; that is no drift.
	if _, wanted := w.want[chain]; wanted && known && !w.dirty[chain] {
		w.watch.found = append(w.watch.found, describeDrift(chain, have.rules, saved, exists))
		if exists && len(saved) == len(have.rules) {
			w.watch.doubted[chain] = digest(saved)
		}
	}
	if exists {
		w.have[chain] = confirmed{rules: saved, saved: true}
	} else {
		delete(w.have, chain)
	}
	w.review(chain)
}

func (w *Writer) adoptJumps(ctx context.Context, table string, s snapshot) error {
	for _, j := range w.config.Jumps {
		if j.From.Table != table {
			continue
		}
		present, err := w.kernel.hasJump(ctx, j, s)
		if err != nil {
			return err
		}
		if !present && !w.missing[j] && w.watch.costs[table] != 0 {
			w.watch.found = append(w.watch.found, Drift{Chain: j.From, What: "lost its jump to " + j.target().Name, Kind: JumpLost})
		}
		mark(w.missing, j, !present)
		_, exists := s.chains[j.target().Name]
		mark(w.foreign, j.target(), exists && !w.owns(j.target()))
	}
	return nil
}

// learnSpellings reads repaired chains back. One that looks just as it did
// before its repair was never changed: this iptables prints our rules its own
// way, and to go on repairing it would be an endless loop.
func (w *Writer) learnSpellings(ctx context.Context) {
	for _, table := range w.tables {
		var names []string
		for chain := range maps.Keys(w.watch.doubted) {
			if chain.Table == table {
				names = append(names, chain.Name)
			}
		}
		if len(names) == 0 {
			continue
		}
		s, _ := w.kernel.readNamed(ctx, table, names, false) // After an error, the next repair tries again.
		for name, saved := range s.chains {
			chain := Chain{table, name}
			if have, ok := w.have[chain]; ok && !have.matches(saved) && digest(saved) == w.watch.doubted[chain] {
				have.spelling = digest(saved)
				w.have[chain] = have
			}
		}
	}
	clear(w.watch.doubted)
}
