package iptrestore

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"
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
	if err := w.driver.beforeRead(table); err != nil {
		return err
	}
	s, err := w.readOwned(ctx, table)
	if err != nil {
		w.watch.requested = w.watch.requested || !w.unread[table] // Else Load tries again.
		return err
	}
	w.watch.scan.outdate(Chain{Table: table})
	w.adoptTable(table, s, nil)
	return nil
}

// readOwned reads the Writer's chains and jumps in a table. It may run on any goroutine.
func (w *Writer) readOwned(ctx context.Context, table string) (snapshot, error) {
	jumps := w.jumpsIn(table)
	shared := sharedChains(jumps)
	s, err := w.driver.read(ctx, table,
		func(name string) bool { return w.config.Owns(Chain{table, name}) || slices.Contains(shared, name) }, false)
	if err == nil {
		s.jumps, err = w.kernel.findJumps(ctx, jumps, s)
	}
	s.at = time.Now()
	return s, err
}

// adoptTable takes s as the state of a table, but for the chains in outdated.
func (w *Writer) adoptTable(table string, s snapshot, outdated map[Chain]bool) {
	before, filled := len(w.watch.found), 0
	for chain := range w.have {
		if _, exists := s.chains[chain.Name]; chain.Table == table && !exists && !outdated[chain] {
			w.adopt(chain, nil, false)
		}
	}
	for name, rules := range s.chains {
		if s.opaque[name] {
			rules = opaqueRules
		}
		if chain := (Chain{table, name}); w.config.Owns(chain) && !outdated[chain] {
			w.adopt(chain, rules, true)
			filled += min(len(rules), 1)
		}
	}
	w.adoptJumps(table, s, outdated)
	if !slices.Contains(slices.Collect(maps.Values(s.jumps)), true) {
		markFlush(w.watch.found[before:], filled)
	}
	// Half as much again for parsing. Wall time would count the waits of a busy node.
	w.watch.lastRead[table] = tableRead{s.at, s.cpu * 3 / 2}
}

func (w *Writer) jumpsIn(table string) []Jump {
	return filter(w.config.Jumps, func(j Jump) bool { return j.From.Table == table })
}

// sharedChains returns the names of the chains that jumps are in.
func sharedChains(jumps []Jump) (names []string) {
	for _, j := range jumps {
		names = append(names, j.From.Name)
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
		w.watch.found = append(w.watch.found, describeDrift(chain, saved, exists))
		if exists && len(saved) == len(have.rules) {
			w.watch.edited[chain] = digest(saved)
		}
	}
	if exists {
		w.have[chain] = confirmed{rules: saved, saved: true}
	} else {
		delete(w.have, chain)
	}
	w.reclassify(chain)
}

func (w *Writer) adoptJumps(table string, s snapshot, outdated map[Chain]bool) {
	_, readBefore := w.watch.lastRead[table]
	for _, j := range w.jumpsIn(table) {
		if present := s.jumps[j]; !outdated[j.From] {
			if j.Last {
				w.places[j], _ = placeLast(j, s.chains[j.From.Name])
			}
			if !present && !w.missing[j] && readBefore {
				what := "lost its jump to "
				if w.places[j].copies > 0 {
					what = "no longer ends with its jump to "
				}
				w.watch.found = append(w.watch.found, Drift{Chain: j.From, What: what + j.target().Name})
			}
			mark(w.missing, j, !present)
		}
		if _, exists := s.chains[j.target().Name]; !outdated[j.target()] {
			mark(w.foreign, j.target(), exists && !w.config.Owns(j.target()))
		}
	}
}

// learnSpellings reads repaired chains back. One that looks just as it did
// before its repair was never changed: this iptables prints our rules its own
// way, and to go on repairing it would be an endless loop.
func (w *Writer) learnSpellings(ctx context.Context) {
	for _, table := range w.tables {
		var names []string
		for chain := range maps.Keys(w.watch.edited) {
			if chain.Table == table {
				names = append(names, chain.Name)
			}
		}
		if len(names) == 0 {
			continue
		}
		s, _ := w.driver.readChains(ctx, table, names, false) // After an error, the next repair tries again.
		for name, saved := range s.chains {
			chain := Chain{table, name}
			if have, ok := w.have[chain]; ok && !have.matches(saved) && digest(saved) == w.watch.edited[chain] {
				have.spelling = digest(saved)
				w.have[chain] = have
			}
		}
	}
	clear(w.watch.edited)
}
