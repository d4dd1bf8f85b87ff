package iptrestore

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Cause says why iptables failed. The exit code cannot: 4 stands for a busy
// lock, a lack of memory and a rule that nft rejected alike.
type Cause string

// The causes.
const (
	CauseLock     Cause = "lock"     // another program holds the xtables lock
	CauseRejected Cause = "rejected" // iptables or the kernel refused the input
	CauseTooLong  Cause = "too_long" // the batch exceeds the netlink buffer
	CauseTimeout  Cause = "timeout"  // the program hung, and was ended
	CauseSystem   Cause = "system"   // permissions, memory, a missing program
)

// Error is a failed run of an iptables program.
type Error struct {
	Cause Cause
	// Chain is the chain of the line that failed, if iptables named one.
	Chain string
	// Holder is who had the xtables lock, if Writer.Lock gave up on it.
	Holder Holder

	message string
	line    string // of the input, if iptables named one
	code    int    // of the exit
	// muteTable is the table whose commit failed, if iptables gave no reason.
	muteTable string
}

func (e *Error) Error() string { return e.message }

// CauseOf returns the Cause of the Error in err's chain, or "" without one.
func CauseOf(err error) Cause {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Cause
	}
	return ""
}

// sameRejection reports whether two attempts were refused for the same line and reason.
func sameRejection(a, b error) bool {
	first, _ := errors.AsType[*Error](a)
	second, _ := errors.AsType[*Error](b)
	return first != nil && second != nil && first.line != "" && *first == *second
}

var (
	lineNumber   = regexp.MustCompile(`\bline:? (\d{1,9})\b`)
	systemFaults = []string{
		"Permission denied", "Operation not permitted", "can't open lock file",
		"unable to initialize table", "Failed to initialize", "Could not fetch rule set generation id",
	}
	// shortage has the words of glibc, musl, the dynamic linker and iptables for resources that have run out.
	shortage = regexp.MustCompile(`(?i)cannot allocate memory|out of memory|memory allocation|\bOOM\b|` +
		`failed to map segment|no buffer space|resource temporarily unavailable|too many open files`)
	muteFailure = regexp.MustCompile(`line \d+ failed\.?$`)
	missingSet  = regexp.MustCompile(`\bSet \S+ doesn't exist`)
)

func mentionsShortage(stderr string) bool { return shortage.MatchString(stderr) }

// MissingSet reports whether iptables failed because a rule names an ipset that does
// not exist. That is no fault of the rule, so the Cause is CauseSystem.
func MissingSet(err error) bool {
	return CauseOf(err) == CauseSystem && missingSet.MatchString(err.Error())
}

// refused reports whether iptables said that it, or the kernel, has no such extension or option.
func refused(err error) bool {
	const badParameter, wrongVersion = 2, 3
	e, ok := errors.AsType[*Error](err)
	return ok && e.Cause == CauseRejected && (e.code == badParameter || e.code == wrongVersion ||
		strings.Contains(e.message, "No chain/target/match") ||
		strings.Contains(e.message, "(No such file or directory)"))
}

func classify(program string, exitCode int, stderr string, input []byte) *Error {
	e := &Error{Cause: CauseRejected, code: exitCode}
	switch {
	case strings.Contains(stderr, "holding the xtables lock"):
		e.Cause = CauseLock
	case strings.Contains(stderr, "Message too long"):
		e.Cause = CauseTooLong
	case exitCode > 4, mentionsShortage(stderr), missingSet.MatchString(stderr),
		slices.ContainsFunc(systemFaults, func(s string) bool { return strings.Contains(stderr, s) }):
		e.Cause = CauseSystem
	}
	e.message = fmt.Sprintf("%s exited with %d: %s", program, exitCode, strings.Join(strings.Fields(stderr), " "))
	if m := lineNumber.FindStringSubmatch(stderr); m != nil && e.Cause == CauseRejected {
		n, _ := strconv.Atoi(m[1]) // At most nine digits.
		var table string
		e.line, table = inputLine(input, n)
		if e.line == "COMMIT" && muteFailure.MatchString(stderr) {
			e.muteTable = table
		}
		if e.line != "" {
			e.Chain = chainOfLine(e.line)
			e.message += fmt.Sprintf(" [line %d: %s]", n, e.line)
		}
	}
	return e
}

// inputLine returns a line of iptables-restore's input, and the table that it is about.
func inputLine(input []byte, number int) (text, table string) {
	for line := range bytes.Lines(input) {
		if line[0] == '*' {
			table = string(bytes.TrimSpace(line[1:]))
		}
		number--
		if number == 0 {
			return string(bytes.TrimSpace(line)), table
		}
	}
	return "", ""
}

func chainOfLine(line string) string {
	switch fields := strings.Fields(line); {
	case strings.HasPrefix(line, ":"):
		return fields[0][1:]
	case strings.HasPrefix(line, "-") && len(fields) > 1:
		return fields[1]
	}
	return ""
}

// incompatible reports whether iptables could not print a chain: it holds a native
// nft rule or an extension that is not installed, or it has just been deleted.
func incompatible(err error) bool {
	return CauseOf(err) == CauseRejected && slices.ContainsFunc(
		[]string{"is incompatible", "Parsing nftables rule failed", "No chain/target/match", "Can't find library for"},
		func(s string) bool { return strings.Contains(err.Error(), s) })
}
