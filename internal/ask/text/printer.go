// Package text writes reports for people: aligned, coloured on a terminal, and
// with every control character from outside made harmless.
package text

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Span is a piece of a line in one style. Its text is escaped when printed.
type Span struct {
	text string
	sgr  string
}

// Plain is text without a style. Like the other styles, it formats as fmt.Sprintf.
func Plain(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), ""} }

// Bold is for names and headings.
func Bold(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), "1"} }

// Dim is for detail.
func Dim(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), "2"} }

// Good is green.
func Good(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), "32"} }

// Warn is yellow.
func Warn(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), "33"} }

// Bad is red.
func Bad(format string, args ...any) Span { return Span{fmt.Sprintf(format, args...), "31"} }

func (s Span) width() int { return utf8.RuneCountInString(Escape(s.text)) }

// Escape spells out what a terminal would act on or hide: control characters,
// line breaks, direction marks and invalid UTF-8.
func Escape(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if char := s[:size]; unicode.IsPrint(r) && (r != utf8.RuneError || size > 1) {
			b.WriteString(char)
		} else {
			b.WriteString(strings.Trim(strconv.Quote(char), `"`))
		}
		s = s[size:]
	}
	return b.String()
}

// EscapeLines is Escape for a text of several lines.
func EscapeLines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = Escape(line)
	}
	return strings.Join(lines, "\n")
}

// Printer writes lines of spans. After a failed write it writes no more.
type Printer struct {
	w      io.Writer
	colour bool
	err    error
}

// NewPrinter returns a Printer that uses colour if w is a terminal, unless
// NO_COLOR is set or TERM is "dumb".
func NewPrinter(w io.Writer) *Printer {
	return &Printer{w: w, colour: IsTerminal(w) && os.Getenv("NO_COLOR") == ""}
}

// IsTerminal reports whether w is one that understands escape sequences.
func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// Err returns the first error in writing.
func (p *Printer) Err() error { return p.err }

// Line writes the spans, with nothing between them, and ends the line.
func (p *Printer) Line(spans ...Span) {
	if p.err != nil {
		return
	}
	var b strings.Builder
	for _, s := range spans {
		if p.colour && s.sgr != "" && s.text != "" {
			b.WriteString("\x1b[" + s.sgr + "m" + Escape(s.text) + "\x1b[0m")
		} else {
			b.WriteString(Escape(s.text))
		}
	}
	_, p.err = io.WriteString(p.w, strings.TrimRight(b.String(), " ")+"\n")
}
