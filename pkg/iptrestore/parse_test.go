package iptrestore

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const sampleInput = "*nat\n:A - [0:0]\n-A A -j NOPE\n-X B\nCOMMIT\n"

var failures = []struct {
	code   int
	stderr string
	cause  Cause
	chain  string
}{
	{4, "Another app is currently holding the xtables lock. Stopped waiting after 5s.", CauseLock, ""},
	{4, "iptables-nft-restore v1.8.9 (nf_tables): \nline 4: CHAIN_DEL failed (Device or resource busy): chain B",
		CauseRejected, "B"},
	{2, "Chain 'NOPE' does not exist\nError occurred at line: 3", CauseRejected, "A"},
	{1, "iptables-restore: line 5 failed", CauseRejected, ""},
	{1, "iptables-restore: line 99999999999999999999 failed", CauseRejected, ""},
	{4, "sendmsg() failed: Message too long\niptables-restore: line 5 failed", CauseTooLong, ""},
	{4, "Could not fetch rule set generation id: Permission denied (you must be root)", CauseSystem, ""},
	{127, "not found", CauseSystem, ""},
}

func TestClassify(t *testing.T) {
	for _, f := range failures {
		if e := classify("restore", f.code, f.stderr, []byte(sampleInput)); e.Cause != f.cause || e.Chain != f.chain {
			t.Errorf("%q: got %s in chain %q", f.stderr, e.Cause, e.Chain)
		}
	}
}

func FuzzClassify(f *testing.F) {
	for _, failure := range failures {
		f.Add(failure.code, failure.stderr, sampleInput)
	}
	f.Fuzz(func(t *testing.T, code int, stderr, input string) {
		e := classify("restore", code, stderr, []byte(input))
		if e.Cause == "" || strings.Contains(e.Error(), "\n") || !strings.Contains(input, e.Chain) {
			t.Errorf("got %+v", e)
		}
	})
}

const sampleLocks = `1: POSIX  ADVISORY  WRITE 11 00:19:7 0 EOF
2: FLOCK  ADVISORY  WRITE 22 00:20:7 0 EOF
3: FLOCK  ADVISORY  WRITE 33 00:19:7 0 EOF
3: -> FLOCK  ADVISORY  WRITE 44 00:19:7 0 EOF
4: FLOCK  ADVISORY  WRITE 55 00:19:77 0 EOF
5: FLOCK  ADVISORY  WRITE 0 00:19:8 0 EOF
`

func TestFindFlock(t *testing.T) {
	for inode, want := range map[uint64]int{7: 33, 77: 55, 8: 0, 9: 0} {
		if got := findFlock(sampleLocks, "00:19", inode); got != want {
			t.Errorf("inode %d: got pid %d, want %d", inode, got, want)
		}
	}
	if got := findFlock(sampleLocks, "00:99", 77); got != 55 {
		t.Errorf("on another device: got pid %d", got)
	}
}

func FuzzFindFlock(f *testing.F) {
	f.Add(sampleLocks, uint64(7))
	f.Fuzz(func(t *testing.T, locks string, inode uint64) {
		if pid := findFlock(locks, "00:19", inode); pid < 0 || pid > 0 && !strings.Contains(locks, strconv.Itoa(pid)) {
			t.Errorf("got pid %d", pid)
		}
	})
}

const sampleSave = "# Generated\n*nat\n:OUTPUT ACCEPT [0:0]\n:A - [0:0]\n:B - [0:0]\n-A OUTPUT -j A\n[1:2] -A A -j " +
	"B\n-A A\n-N C\n-A C -j RETURN\n-A C -p tcp \nCOMMIT\n"

func parseListing(pieces ...string) map[string][]string {
	l := newListing(func(chain string) bool { return chain != "OUTPUT" })
	for _, piece := range pieces {
		_, _ = l.Write([]byte(piece))
	}
	return l.result()
}

func TestListing(t *testing.T) {
	want := map[string][]string{"OUTPUT": nil, "A": {"[1:2]-j B", ""}, "B": nil, "C": {"-j RETURN", "-p tcp"}}
	if got := parseListing(sampleSave); !maps.EqualFunc(got, want, slices.Equal) {
		t.Errorf("got %q", got)
	}
}

// FuzzListing checks that the result does not depend on where a pipe cuts the text.
func FuzzListing(f *testing.F) {
	f.Add(sampleSave, uint(40))
	f.Fuzz(func(t *testing.T, text string, cut uint) {
		cut %= uint(len(text) + 1)
		whole := parseListing(text)
		if got := parseListing(text[:cut], text[cut:]); !maps.EqualFunc(got, whole, slices.Equal) {
			t.Errorf("in pieces %q, whole %q", got, whole)
		}
		for _, rule := range slices.Concat(slices.Collect(maps.Values(whole))...) {
			if counted := parseCounted(rule); len(counted.Rule) > len(rule) || !sameJump(rule, rule+" ") {
				t.Errorf("rule %q reads as %+v", rule, counted)
			}
		}
	})
}

func TestSplitRule(t *testing.T) {
	want := []string{"--comment", `a "b" -j c`, "", "-j", "X"}
	if got := SplitRule(`--comment "a \"b\" -j c"  "" -j X`); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestRemovedRules(t *testing.T) {
	for _, c := range []struct{ old, current, want string }{
		{"abc", "ac", "b"}, {"aba", "b", "aa"}, {"aba", "ab", ""}, {"abc", "ca", ""}, {"ab", "c", ""},
	} {
		removed, ok := removedRules(strings.Split(c.old, ""), strings.Split(c.current, ""))
		if ok != (c.want != "") || ok && strings.Join(removed, "") != c.want {
			t.Errorf("%s to %s: got %q, %v", c.old, c.current, removed, ok)
		}
	}
}
