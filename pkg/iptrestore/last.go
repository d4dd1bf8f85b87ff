package iptrestore

import (
	"regexp"
	"slices"
	"strconv"
)

// place says how to put a jump where it belongs. The zero place is first in its chain.
type place struct {
	last bool
	// copies of the jump are elsewhere in the chain, and are deleted.
	copies int
	// position is that of the chain's catch-all rule once they are, or 0 if it has none.
	position int
}

var (
	// catchAll is a rule that does what a policy of DROP would.
	catchAll = regexp.MustCompile(`^(-m comment --comment ("[^"]*"|\S+) )?-j (DROP|REJECT( --reject-with \S+)?)$`)
	// stopsNothing is a rule that may follow a last jump. Some programs, such as
	// Calico, want rules like these at the very end.
	stopsNothing = regexp.MustCompile(`(^| )-j (ACCEPT|MARK --set-xmark \S+)$`)
)

// placeLast reports whether a jump is at the end of a chain's rules, and how to move it there.
func placeLast(j Jump, rules []string) (p place, placed bool) {
	for i, rule := range rules {
		switch {
		case sameJump(rule, j.Rule):
			p.copies++
			placed = p.copies == 1 && p.position == 0
		case p.position > 0:
		case catchAll.MatchString(rule):
			p.position = i + 1 - p.copies
		case !stopsNothing.MatchString(rule):
			placed = false
		}
	}
	return p, placed
}

// commands returns the lines of a restore that put a jump in its place.
func (p place) commands(chain, rule string) []string {
	lines := slices.Repeat([]string{"-D " + chain + " " + rule}, p.copies)
	switch {
	case !p.last:
		return append(lines, "-I "+chain+" "+rule)
	case p.position == 0:
		return append(lines, "-A "+chain+" "+rule)
	}
	return append(lines, "-I "+chain+" "+strconv.Itoa(p.position)+" "+rule)
}
