package iptrestore

import (
	"bufio"
	"bytes"
	"io"
	"maps"
	"slices"
)

type action uint8

const (
	replace     action = iota // create or empty the chain, then append the rules
	appendRules               // to a chain that exists
	deleteRules               // by their text
	insertJump                // in a shared chain
	create                    // a chain that is not ours, and so must not be emptied
	remove                    // an empty chain
)

var commands = [...]string{replace: "-A ", appendRules: "-A ", deleteRules: "-D "}

// step is one change to one chain.
type step struct {
	chain  Chain
	action action
	rules  []string
	place  place // of insertJump
	// phase separates commits: steps that are next to each other and have the
	// same table and phase may commit together.
	phase uint8
}

// size is roughly the number of netlink messages in the step.
func (s step) size() int { return 1 + len(s.rules) }

func (s step) commitsWith(other step) bool {
	return s.chain.Table == other.chain.Table && s.phase == other.phase
}

// render returns the restore input for steps.
func render(steps []step) []byte {
	size := 0
	for _, s := range steps {
		size += 2*len(s.chain.Name) + 32
		for _, rule := range s.rules {
			size += len(s.chain.Name) + len(rule) + len("-A  \n")
		}
	}
	b := bytes.NewBuffer(make([]byte, 0, size))
	_ = writeSteps(b, steps) // A Buffer does not fail.
	return b.Bytes()
}

func writeSteps(to io.Writer, steps []step) error {
	w := bufio.NewWriter(to)
	line := func(parts ...string) {
		for _, part := range parts {
			_, _ = w.WriteString(part) // Flush reports the first error.
		}
		_ = w.WriteByte('\n')
	}
	for len(steps) > 0 {
		first := steps[0]
		end := slices.IndexFunc(steps, func(s step) bool { return !s.commitsWith(first) })
		if end < 0 {
			end = len(steps)
		}
		line("*", first.chain.Table)
		for _, name := range declared(steps[:end]) {
			line(":", name, " - [0:0]")
		}
		for _, s := range steps[:end] {
			switch s.action {
			case create:
				line("-N ", s.chain.Name)
			case remove:
				line("-X ", s.chain.Name)
			case insertJump:
				for _, command := range s.place.commands(s.chain.Name, s.rules[0]) {
					line(command)
				}
			default:
				for _, rule := range s.rules {
					line(commands[s.action], s.chain.Name, " ", rule)
				}
			}
		}
		line("COMMIT")
		steps = steps[end:]
	}
	return w.Flush()
}

// declared returns the chains that steps replace, sorted.
func declared(steps []step) []string {
	var names []string
	for _, s := range steps {
		if s.action == replace {
			names = append(names, s.chain.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Render writes the restore input that creates chains and jumps in an empty
// kernel. Two calls with the same rules write the same text.
func Render(w io.Writer, chains map[Chain][]string, jumps []Jump) error {
	var steps []step
	for _, chain := range slices.SortedFunc(maps.Keys(chains), compareChains) {
		if err := checkRules(chains[chain]); err != nil {
			return err
		}
		steps = append(steps, step{chain: chain, action: replace, rules: chains[chain]})
	}
	steps = append(steps, jumpSteps(jumps, nil, func(c Chain) bool { _, ok := chains[c]; return ok })...)
	slices.SortStableFunc(steps, func(a, b step) int {
		return compareChains(Chain{Table: a.chain.Table}, Chain{Table: b.chain.Table})
	})
	return writeSteps(w, steps)
}

// jumpSteps inserts jumps, and first creates the targets that do not exist.
func jumpSteps(jumps []Jump, places map[Jump]place, exists func(Chain) bool) []step {
	var steps []step
	// The place of a Last jump counts the rules as they were read.
	last := filter(jumps, func(j Jump) bool { return j.Last })
	for _, j := range append(last, filter(jumps, func(j Jump) bool { return !j.Last })...) {
		target := j.target()
		if !exists(target) && !slices.ContainsFunc(steps, func(s step) bool { return s.chain == target }) {
			steps = append(steps, step{chain: target, action: create})
		}
		at := places[j]
		at.last = j.Last
		steps = append(steps, step{chain: j.From, action: insertJump, rules: []string{j.Rule}, place: at})
	}
	return steps
}

func (j Jump) target() Chain {
	_, name := jumpTarget(j.Rule)
	return Chain{j.From.Table, name}
}
