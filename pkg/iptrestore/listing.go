package iptrestore

import (
	"bytes"
	"strconv"
	"strings"
)

// listing is an io.Writer that parses what iptables-save or iptables -S prints.
type listing struct {
	keep   func(chain string) bool // whose rules are wanted
	chains map[string][]string
	// policies has those of the built-in chains, in the form of a rule.
	policies map[string]string
	partial  []byte

	chain   string // the chain being read, and its rules so far
	keeping bool
	rules   []string
}

func newListing(keep func(chain string) bool) *listing {
	return &listing{keep: keep, chains: map[string][]string{}, policies: map[string]string{}}
}

func (l *listing) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		line, after, complete := bytes.Cut(rest, []byte{'\n'})
		if len(l.partial) > 0 || !complete {
			l.partial = append(l.partial, line...)
			line = l.partial
		}
		if complete {
			l.parse(line)
			l.partial = l.partial[:0]
		}
		rest = after
	}
	return len(p), nil
}

func (l *listing) parse(line []byte) {
	var counters []byte // iptables-save --counters puts "[1:60] " first.
	if bytes.HasPrefix(line, []byte{'['}) {
		counters, line, _ = bytes.Cut(line, []byte{' '})
	}
	line = bytes.TrimRight(line, " ") // iptables-nft 1.8.7 ends a rule without a target in a space.
	command, rest, _ := bytes.Cut(line, []byte{' '})
	name, rule, _ := bytes.Cut(rest, []byte{' '})
	switch {
	case string(command) == "-A":
		if string(name) != l.chain {
			l.begin(string(name))
		}
		if l.keeping {
			l.rules = append(l.rules, string(counters)+string(rule))
		}
	case string(command) == "-N":
		l.begin(string(name))
	case string(command) == "-P":
		l.begin(string(name))
		l.policies[l.chain] = string(rule)
	case bytes.HasPrefix(command, []byte{':'}): // ":INPUT DROP [1:60]", or ":OTHER - [0:0]"
		l.begin(string(command[1:]))
		if string(name) != "-" {
			l.policies[l.chain] = string(rule) + string(name)
		}
	}
}

// begin files the rules read so far, and turns to another chain.
func (l *listing) begin(chain string) {
	if l.chain != "" {
		l.chains[l.chain] = append(l.chains[l.chain], l.rules...)
	}
	l.chain, l.keeping, l.rules = chain, l.keep(chain), l.rules[:0]
}

// result returns every chain seen, with the rules of those that were wanted.
func (l *listing) result() map[string][]string {
	l.begin("")
	return l.chains
}

// CountedRule is a rule with the traffic that it has matched since it was written.
type CountedRule struct {
	Rule           string
	Packets, Bytes uint64
}

// parseCounted understands "[1:60]RULE", as listing keeps it, and the
// "MATCHES -c 1 60 -j TARGET" of iptables -S -v.
func parseCounted(text string) CountedRule {
	counted := func(rule, packets, size string) CountedRule {
		c := CountedRule{Rule: strings.TrimSpace(rule)}
		c.Packets, _ = strconv.ParseUint(packets, 10, 64) // Zero if unreadable.
		c.Bytes, _ = strconv.ParseUint(size, 10, 64)
		return c
	}
	if rest, ok := strings.CutPrefix(text, "["); ok {
		counters, rule, _ := strings.Cut(rest, "]")
		packets, size, _ := strings.Cut(counters, ":")
		return counted(rule, packets, size)
	}
	text = " " + text
	at := strings.LastIndex(text, " -c ")
	if at < 0 {
		return counted(text, "", "")
	}
	packets, rest, _ := strings.Cut(text[at+len(" -c "):], " ")
	size, target, _ := strings.Cut(rest, " ")
	return counted(text[:at]+" "+target, packets, size)
}
