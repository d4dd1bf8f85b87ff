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

func TestALastJumpGoesBeforeNATThoughFilterComesLast(t *testing.T) {
	onBothBackends(t, func(b *fixture) {
		const reject = "-j REJECT --reject-with icmp-port-unreachable"
		b.restart(Jump{From: Chain{"filter", "FORWARD"}, Rule: "-j T-XPASS", Last: true})
		b.w.FilterLast()
		b.set(top, dnat(1))
		b.set(gate, reject)
		b.set(Chain{"filter", "T-XPASS"}, "-j T-XLEAF")
		b.set(Chain{"filter", "T-XLEAF"}, "-j ACCEPT")
		b.apply()

		written := strings.Join(b.writes(), "")
		rest := written
		for _, line := range []string{"-A T-XLEAF -j ACCEPT", "-A FORWARD -j T-XPASS", dnat(1), reject} {
			_, after, found := strings.Cut(rest, line)
			if !found {
				b.Fatalf("%q is out of order in:\n%s", line, written)
			}
			rest = after
		}
	})
}
