package iptrestore

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

const filterTable = "filter"

// maxDeletions bounds the rules deleted from one chain by their text, since
// iptables searches the chain for each.
const maxDeletions = 200

// The phases of a write, in their order.
const (
	phaseGuard   uint8 = iota // filter gains its new rules
	phaseMain                 // the other tables change
	phaseUnguard              // filter loses its old rules
)

// plan returns the steps that turn the confirmed chains into the wanted ones.
func (w *Writer) plan() []step {
	var phases [phaseUnguard + 1][]step
	behindLast := map[Chain]bool{}
	for _, j := range w.config.Jumps {
		if w.filterLast && j.Last {
			w.reach(j.target(), behindLast)
		}
	}
	add := func(phase uint8, s step) {
		if w.filterLast && phase == phaseGuard && !s.place.last && !behindLast[s.chain] {
			phase = phaseUnguard
		}
		s.phase = phase
		phases[phase] = append(phases[phase], s)
	}
	chains := w.calleesFirst()
	filterOnly := !slices.ContainsFunc(chains, func(c Chain) bool { return c.Table != filterTable })
	for _, chain := range chains {
		s, have, want := w.change(chain), w.have[chain].rules, w.want[chain]
		switch {
		case chain.Table != filterTable:
			add(phaseMain, s)
		case filterOnly || w.filterLast || len(without(have, want)) == 0:
			add(phaseGuard, s)
		default:
			if added := without(want, have); len(added) > 0 {
				add(phaseGuard, step{chain: chain, action: appendRules, rules: added})
			}
			add(phaseUnguard, s)
		}
	}
	for _, s := range w.planJumps() {
		if s.chain.Table == filterTable {
			add(phaseGuard, s)
		} else {
			add(phaseMain, s)
		}
	}
	slices.SortStableFunc(phases[phaseMain], func(a, b step) int {
		return strings.Compare(a.chain.Table, b.chain.Table)
	})
	return slices.Concat(phases[:]...)
}

// reach adds a wanted chain to found, with all that it leads to.
func (w *Writer) reach(chain Chain, found map[Chain]bool) {
	rules, wanted := w.want[chain]
	if !wanted || found[chain] {
		return
	}
	found[chain] = true
	for _, rule := range rules {
		_, name := jumpTarget(rule)
		w.reach(Chain{chain.Table, name}, found)
	}
}

// change deletes single rules if that is all that a chain needs: the others
// keep their counters, and nft does not revalidate the table for a commit that
// adds nothing.
func (w *Writer) change(chain Chain) step {
	have, want := w.have[chain], w.want[chain]
	if len(want) < len(have.rules) && !have.saved && have.spelling == 0 {
		if removed, ok := removedRules(have.rules, want); ok && len(removed) <= maxDeletions {
			return step{chain: chain, action: deleteRules, rules: removed}
		}
	}
	return step{chain: chain, action: replace, rules: want}
}

func (w *Writer) planJumps() []step {
	missing := filter(w.config.Jumps, func(j Jump) bool { return w.missing[j] })
	return jumpSteps(missing, w.places, func(target Chain) bool { return w.config.Owns(target) || w.foreign[target] })
}

// calleesFirst orders the dirty chains so that each follows all that it jumps
// to, and so that new chains come before any that are in use. New chains are
// unreachable, so writing them changes nothing and costs no revalidation.
func (w *Writer) calleesFirst() []Chain {
	ordered := make([]Chain, 0, len(w.dirty))
	// late chains are in use, or jump to one that is.
	var late []Chain
	isLate := make(map[Chain]bool, len(w.dirty))
	var visit func(chain Chain)
	visit = func(chain Chain) {
		if _, seen := isLate[chain]; seen {
			return
		}
		_, exists := w.have[chain]
		isLate[chain] = exists
		for _, rule := range w.want[chain] {
			if _, name := jumpTarget(rule); name != "" && w.dirty[Chain{chain.Table, name}] {
				visit(Chain{chain.Table, name})
				isLate[chain] = isLate[chain] || isLate[Chain{chain.Table, name}]
			}
		}
		if isLate[chain] {
			late = append(late, chain)
		} else {
			ordered = append(ordered, chain)
		}
	}
	// POSTROUTING finishes what the other hooks' chains begin, so it counts as their callee.
	for _, j := range w.config.Jumps {
		if j.From.Name == "POSTROUTING" && w.dirty[j.target()] {
			visit(j.target())
		}
	}
	for _, chain := range slices.SortedFunc(maps.Keys(w.dirty), compareChains) {
		visit(chain)
	}
	return append(ordered, late...)
}

// split turns a step that is too long for one netlink batch into steps that
// fit, without a moment in which the chain has only part of its rules. The
// rules are built up in a helper chain, and the chain goes to that while it is
// itself refilled behind the goto.
func (w *Writer) split(s step) ([]step, error) {
	parts := func(chain Chain, first action) []step {
		var steps []step
		for rules := range slices.Chunk(s.rules, w.maxSize-1) {
			steps = append(steps, step{chain: chain, action: first, rules: rules, phase: s.phase})
			if first == replace {
				first = appendRules
			}
		}
		return steps
	}
	if _, exists := w.have[s.chain]; s.action != replace || !exists || w.garbage.all[s.chain] {
		return parts(s.chain, s.action), nil
	}
	helper, err := w.helperChain(s.chain.Table)
	if err != nil {
		return nil, err
	}
	detour := []string{"-g " + helper.Name}
	return slices.Concat(
		parts(helper, replace),
		[]step{{chain: s.chain, action: replace, rules: detour, phase: s.phase}},
		parts(s.chain, appendRules),
		// A phase of its own: iptables looks for the rule in the kernel's state.
		[]step{{chain: s.chain, action: deleteRules, rules: detour, phase: ^s.phase}},
	), nil
}

// helperChain returns an unused name. A helper left by a run that was killed
// may still be carrying traffic.
func (w *Writer) helperChain(table string) (Chain, error) {
	for _, pattern := range w.config.Owned[table] {
		prefix, ok := strings.CutSuffix(pattern, "*")
		for n := 0; ok; n++ {
			chain := Chain{table, fmt.Sprint(prefix, "1TMP", n)}
			_, exists := w.have[chain]
			_, wanted := w.want[chain]
			ok = w.config.Owns(chain)
			if ok && !exists && !wanted {
				return chain, nil
			}
		}
	}
	return Chain{}, fmt.Errorf("table %s needs a helper chain, and Owned has no prefix to name it by", table)
}
