// Package textfile has what the readers of manifests and of configuration files
// share: how bytes become text, and plain words for what a parser trips over.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrTooLarge is what Read returns for text beyond its limit.
var ErrTooLarge = errors.New("too large")

// Read returns a file as UTF-8. One without a byte order mark is taken to have
// the encoding unmarked.
func Read(file io.Reader, unmarked encoding.Encoding, limit int) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(unmarked.NewDecoder())), int64(limit)+1))
	if len(text) > limit {
		return nil, ErrTooLarge
	}
	return text, err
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
}

// WithHint adds the likely cause to an error from parsing text, which starts on
// the given line of its file.
func WithHint(err error, text []byte, firstLine int) error {
	text = text[:min(len(text), 1<<20)] // More than that is no paste.
	for _, mark := range pasteMarks {
		if at := mark.pattern.FindIndex(text); at != nil {
			return fmt.Errorf("%w (line %d %s)", err, firstLine+bytes.Count(text[:at[0]], []byte("\n")), mark.advice)
		}
	}
	return err
}

// Describe says how a value of a Go type is written in a file.
func Describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string (put it in quotes)"
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Slice:
		return "a list"
	case reflect.Struct, reflect.Map:
		return "a mapping"
	case reflect.Float32, reflect.Float64:
		return "a number, without quotes"
	default:
		return "a whole number (" + t.Kind().String() + "), without quotes"
	}
}
