package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// largeDocument is the size from which a YAML list is parsed item by item.
// Below it, items can still share anchors.
const largeDocument = 1 << 20

// split cuts a file into pieces.
func split(whole piece) ([]piece, error) {
	text := bytes.TrimSpace(whole.text)
	if !bytes.HasPrefix(text, []byte("{")) && !bytes.HasPrefix(text, []byte("[")) {
		return splitYAML(whole)
	}
	pieces, ok := splitJSON(whole)
	if ok {
		return pieces, nil
	}
	// YAML's flow style starts the same way.
	if documents := splitDocuments(whole); len(documents) > 0 {
		if _, err := documents[0].convert(); err == nil {
			return splitYAML(whole)
		}
	}
	return nil, jsonSyntaxError(whole)
}

// cutter takes pieces from a text, front to back, and counts the lines.
type cutter struct {
	whole        piece
	offset, line int
}

func newCutter(whole piece) *cutter { return &cutter{whole: whole, line: whole.line} }

func (c *cutter) cut(start, end int) piece {
	c.line += bytes.Count(c.whole.text[c.offset:start], []byte("\n"))
	c.offset = start
	p := c.whole
	p.line, p.text = c.line, p.text[start:end]
	return p
}

// itemType returns the type that a list implies for its items, and whether t
// is a list at all.
func itemType(t metav1.TypeMeta) (metav1.TypeMeta, bool) {
	kind, isList := strings.CutSuffix(t.Kind, "List")
	if kind == "" {
		return metav1.TypeMeta{}, isList
	}
	return metav1.TypeMeta{APIVersion: t.APIVersion, Kind: kind}, isList
}

func splitYAML(whole piece) ([]piece, error) {
	var pieces []piece
	for _, document := range splitDocuments(whole) {
		parts := []piece{document}
		if len(document.text) >= largeDocument {
			var err error
			if parts, err = splitYAMLList(document); err != nil {
				return nil, err
			}
		}
		pieces = append(pieces, parts...)
	}
	return pieces, nil
}

// boundary matches what ends a document. YAML allows these nowhere else at the
// margin, so no parser is needed to find them.
var boundary = regexp.MustCompile(`\A(?:(?:---|\.\.\.)(?:[ \t]+|\n|\z)|%(?:YAML|TAG) .*)`)

func splitDocuments(whole piece) []piece {
	var documents []piece
	c := newCutter(whole)
	start, offset := 0, 0
	for line := range bytes.Lines(whole.text) {
		if line[0] == '-' || line[0] == '.' || line[0] == '%' {
			if marker := boundary.Find(line); marker != nil {
				documents = append(documents, c.cut(start, offset))
				start = offset + len(marker)
			}
		}
		offset += len(line)
	}
	return append(documents, c.cut(start, offset))
}

// splitYAMLList cuts a list in kubectl's layout into its items. Any other
// document stays in one piece.
func splitYAMLList(document piece) ([]piece, error) {
	starts, end := findYAMLItems(document.text)
	if len(starts) == 0 {
		return []piece{document}, nil
	}
	// The rest of the document, with blank lines in place of the items.
	frame := document
	blanks := bytes.Repeat([]byte("\n"), bytes.Count(document.text[starts[0]:end], []byte("\n")))
	frame.text = slices.Concat(document.text[:starts[0]], blanks, document.text[end:])
	v, err := frame.convert()
	if err != nil {
		return nil, err
	}
	h, err := v.header()
	if err != nil {
		return nil, err
	}
	implied, isList := itemType(h.TypeMeta)
	if !isList {
		return []piece{document}, nil
	}
	// Each item keeps its dash, and so is a sequence of one.
	document.implied = implied
	c := newCutter(document)
	items := make([]piece, len(starts))
	for i, next := range append(starts[1:], end) {
		items[i] = c.cut(starts[i], next)
	}
	return items, nil
}

// findYAMLItems returns where each entry of the top-level "items" starts, and
// where the last one ends.
func findYAMLItems(text []byte) (starts []int, end int) {
	inItems, itemIndent := false, 0
	for line := range bytes.Lines(text) {
		content := bytes.TrimLeft(line, " ")
		indent := len(line) - len(content)
		content = bytes.TrimSpace(content)
		isEntry := bytes.HasPrefix(content, []byte("- ")) || string(content) == "-"
		switch {
		case !inItems:
			inItems = indent == 0 && string(content) == "items:"
		case len(content) == 0 || content[0] == '#':
		case isEntry && (len(starts) == 0 || indent == itemIndent):
			starts, itemIndent = append(starts, end), indent
		case len(starts) == 0 || indent <= itemIndent:
			return starts, end
		}
		end += len(line)
	}
	return starts, end
}

// splitJSON cuts a run of JSON values into objects and the items of lists. It
// reports false on a syntax error.
func splitJSON(whole piece) (pieces []piece, ok bool) {
	whole.isJSON = true
	s := jsonScanner{json.NewDecoder(bytes.NewReader(whole.text)), whole.text}
	c := newCutter(whole)
	for s.next() < len(s.text) {
		var err error
		var spans []span
		c.whole.implied = metav1.TypeMeta{}
		if s.text[s.next()] == '{' {
			spans, c.whole.implied, err = s.object()
		} else {
			spans, err = s.array()
		}
		if err != nil {
			return nil, false
		}
		for _, sp := range spans {
			pieces = append(pieces, c.cut(sp.start, sp.end))
		}
	}
	return pieces, true
}

type span struct{ start, end int }

// jsonScanner finds the bounds of values without holding a copy of a list.
type jsonScanner struct {
	*json.Decoder
	text []byte
}

// next returns where the next value starts.
func (s jsonScanner) next() int {
	return len(s.text) - len(bytes.TrimLeft(s.text[s.InputOffset():], " \t\n,:"))
}

// array returns the spans of an array's elements, or of the value if it is no array.
func (s jsonScanner) array() (spans []span, err error) {
	one := func() error {
		start := s.next()
		err := s.Decode(new(json.RawMessage))
		spans = append(spans, span{start, int(s.InputOffset())})
		return err
	}
	if !bytes.HasPrefix(s.text[s.next():], []byte("[")) {
		err = one()
	} else {
		err = s.each(one)
	}
	return spans, err
}

// object returns the spans of a list's items, or else the object's own.
func (s jsonScanner) object() (items []span, implied metav1.TypeMeta, err error) {
	start := s.next()
	var t metav1.TypeMeta
	err = s.each(func() error {
		key, err := s.Token()
		if err != nil {
			return err
		}
		if key == "items" {
			items, err = s.array()
			return err
		}
		var raw json.RawMessage
		err = s.Decode(&raw)
		switch key {
		case "apiVersion":
			t.APIVersion = strings.Trim(string(raw), `"`)
		case "kind":
			t.Kind = strings.Trim(string(raw), `"`)
		}
		return err
	})
	if implied, isList := itemType(t); isList && len(items) > 0 {
		return items, implied, err
	}
	return []span{{start, int(s.InputOffset())}}, metav1.TypeMeta{}, err
}

// each calls member until the object or array that starts here is read.
func (s jsonScanner) each(member func() error) error {
	_, err := s.Token()
	for err == nil && s.More() {
		err = member()
	}
	if err == nil {
		_, err = s.Token()
	}
	return err
}

// jsonSyntaxError reads the text again, whole: only then are offsets exact.
func jsonSyntaxError(whole piece) error {
	decoder := json.NewDecoder(bytes.NewReader(whole.text))
	var err error
	for err == nil {
		err = decoder.Decode(new(json.RawMessage))
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return whole.errorAtOffset(int(syntax.Offset)-1, "invalid JSON: "+err.Error())
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the text ends in the middle of a value")
	}
	return whole.errorAtOffset(len(bytes.TrimRight(whole.text, " \t\n")), "invalid JSON: "+err.Error())
}
