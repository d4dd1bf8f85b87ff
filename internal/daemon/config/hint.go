package config

import (
	"bytes"
	"fmt"
	"regexp"
)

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

// withSyntaxHint adds the likely cause to an error from parsing text.
func withSyntaxHint(err error, text []byte) error {
	for _, mark := range pasteMarks {
		if at := mark.pattern.FindIndex(text); at != nil {
			return fmt.Errorf("%w (line %d %s)", err, 1+bytes.Count(text[:at[0]], []byte("\n")), mark.advice)
		}
	}
	return err
}
