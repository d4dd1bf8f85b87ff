package iptrestore

import (
	"strings"
	"testing"
)

func TestALastJumpFollowsEveryRuleThatMayDrop(t *testing.T) {
	jump := Jump{Rule: "-j END", Last: true}
	for rules, want := range map[string]string{
		"-j POLICY":                       "-A F -j END",
		"-j POLICY; -j END":               "",
		"-j END; -j POLICY":               "-D F -j END; -A F -j END",
		"-j END; -d 10.0.0.1/32 -j DROP":  "-D F -j END; -A F -j END",
		"-j END; -j END":                  "-D F -j END; -D F -j END; -A F -j END",
		"-j END; -i cali+ -j ACCEPT":      "",
		"-j END; -j DROP; -j POLICY":      "",
		"-j POLICY; -j DROP; -j END":      "-D F -j END; -I F 2 -j END",
		"-j END; -j POLICY; -j REJECT":    "-D F -j END; -I F 2 -j END",
		`-m comment --comment "" -j DROP`: "-I F 1 -j END",
	} {
		got := ""
		if at, placed := placeLast(jump, strings.Split(rules, "; ")); !placed {
			at.last = true
			got = strings.Join(at.commands("F", jump.Rule), "; ")
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", rules, got, want)
		}
	}
}
