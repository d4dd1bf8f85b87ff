// Package textfile is how Sluice reads the YAML and JSON that people write, in
// manifests and in its configuration file: bytes become text, text becomes
// documents, and a fault gets its line and a cause in plain words.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrTooLarge is what Read returns for text beyond its limit.
var ErrTooLarge = errors.New("too large")

// Error is a fault on a line.
type Error struct {
	Line  int
	Cause string
}

func (e Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Cause) }

// Text is a file, or a part of one.
type Text struct {
	Bytes []byte
	// FirstLine is the file's line on which Bytes start.
	FirstLine int
}

// LineAt returns the file's line for an offset in the text.
func (t Text) LineAt(offset int) int {
	return t.FirstLine + bytes.Count(t.Bytes[:offset], []byte("\n"))
}

// Read decodes UTF-8, or UTF-16 with a byte order mark. Every line of the text ends in a line feed.
func Read(file io.Reader, limit int) (Text, error) {
	decoded := transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
	data, err := io.ReadAll(io.LimitReader(decoded, int64(limit)+1))
	if err != nil {
		return Text{}, err
	} else if len(data) > limit {
		return Text{}, ErrTooLarge
	}
	for _, end := range []string{"\r\n", "\r", "\n\uFEFF"} { // The last is what concatenated files leave.
		if bytes.Contains(data, []byte(end)) {
			data = bytes.ReplaceAll(data, []byte(end), []byte("\n"))
		}
	}
	text := Text{data, 1}
	if i := slices.IndexFunc(data, func(b byte) bool { return b < ' ' && b != '\n' && b != '\t' }); i >= 0 {
		cause := fmt.Sprintf("control character %q; save this as plain UTF-8 text", data[i])
		return Text{}, Error{text.LineAt(i), cause}
	}
	return text, nil
}

// pasteMarks are what editors and web pages leave in YAML, where the parser's
// own message does not name them.
var pasteMarks = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{regexp.MustCompile("(?m)^```"), "is a Markdown fence: remove it"},
	{regexp.MustCompile(`\x{a0}`), "has a non-breaking space: type a plain one"},
	{regexp.MustCompile(`(?m)^[ \t]*//`), "is a // comment, which neither JSON nor YAML has"},
	{regexp.MustCompile(`(?m)^ *\t+[\w-]`), "is indented with a tab: YAML needs spaces"},
	{regexp.MustCompile(`(?m)^%(YAML|TAG) `), "is a directive: remove it"},
}

// Hint returns the likely cause of an error from parsing the text, to be added to its message, or nothing.
func (t Text) Hint() string {
	head := t.Bytes[:min(len(t.Bytes), 1<<20)] // More than that is no paste.
	for _, mark := range pasteMarks {
		if at := mark.pattern.FindIndex(head); at != nil {
			return fmt.Sprintf(" (line %d %s)", t.LineAt(at[0]), mark.advice)
		}
	}
	return ""
}
