package iptrestore

import (
	"fmt"
	"hash/maphash"
	"regexp"
	"slices"
	"strings"
)

// Chain names a chain.
type Chain struct{ Table, Name string }

func (c Chain) String() string { return c.Table + " " + c.Name }

func compareChains(a, b Chain) int {
	if a.Table != b.Table {
		return strings.Compare(a.Table, b.Table)
	}
	return strings.Compare(a.Name, b.Name)
}

// Jump is a rule in a chain that the Writer shares with other programs, such as
// PREROUTING. If it is missing it is inserted first. It is never moved, so two
// programs that both want first place do not fight.
type Jump struct {
	From Chain
	Rule string
	// Last is for a jump that must not hide other programs' rules. It is kept behind
	// every rule that may stop a packet, but ahead of one that stops all.
	Last bool
}

var chainName = regexp.MustCompile(`^\w[\w.:/-]{0,27}$`)

// checkRules refuses text that could end its line and begin another command.
func checkRules(rules []string) error {
	for _, rule := range rules {
		if strings.IndexByte(rule, '\n') >= 0 || strings.IndexByte(rule, '\r') >= 0 || strings.IndexByte(rule, 0) >= 0 {
			return fmt.Errorf("rule %q is more than one line", rule)
		}
	}
	return nil
}

// jumpTarget returns X for a rule that ends in "-j X" or "-g X", as every jump
// to a chain does, along with the text before that.
func jumpTarget(rule string) (matches, target string) {
	space := strings.LastIndexByte(rule, ' ')
	if space < 2 || (space > 2 && rule[space-3] != ' ') {
		return rule, ""
	}
	if option := rule[space-2 : space]; option != "-j" && option != "-g" {
		return rule, ""
	}
	return rule[:space-2], rule[space+1:]
}

// sameJump ignores quotes and the order of matches, which differ between
// versions of iptables: a jump taken for missing would be added for ever.
func sameJump(a, b string) bool {
	words := func(rule string) []string {
		return slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(rule, `"`, "")))
	}
	return a == b || slices.Equal(words(a), words(b))
}

// removedRules returns the rules to delete from old so that current remains,
// or false if deleting cannot do that. iptables deletes the first rule with a
// given text, so a text must go or stay altogether.
func removedRules(old, current []string) ([]string, bool) {
	removed := without(old, current)
	return removed, len(removed) > 0 && slices.Equal(without(old, removed), current)
}

// without returns the rules of a that b lacks.
func without(a, b []string) []string {
	inB := make(map[string]bool, len(b))
	for _, rule := range b {
		inB[rule] = true
	}
	return filter(a, func(rule string) bool { return !inB[rule] })
}

// filter returns the elements that keep picks, in a new slice.
func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(e T) bool { return !keep(e) })
}

var digestSeed = maphash.MakeSeed()

func digest(rules []string) uint64 { return maphash.String(digestSeed, strings.Join(rules, "\n")) }

// SplitRule splits a rule into its words. Like iptables-restore, it keeps text
// in double quotes together, and there takes a backslash as an escape.
func SplitRule(rule string) []string {
	if !strings.Contains(rule, `"`) {
		return strings.Fields(rule)
	}
	var words []string
	var word []byte
	quoted, started := false, false
	for i := 0; i < len(rule); i++ {
		switch c := rule[i]; {
		case c == '"':
			quoted, started = !quoted, true
		case c == ' ' && !quoted:
			if started {
				words = append(words, string(word))
			}
			word, started = word[:0], false
		default:
			if c == '\\' && quoted && i+1 < len(rule) {
				i++
			}
			word, started = append(word, rule[i]), true
		}
	}
	if started {
		words = append(words, string(word))
	}
	return words
}
