package textfile

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"go.yaml.in/yaml/v4"
)

// Size is what a text costs to parse: a value takes some hundred bytes, however short.
type Size struct{ Bytes, Values int }

// ObjectLimit is the most that Parse takes, with aliases expanded. It is far above
// what an API server stores, which is under 3 MiB.
var ObjectLimit = Size{16 << 20, 500_000}

var tooLarge = fmt.Sprintf("this object is larger than %s (with aliases expanded); "+
	"a list of that size must be laid out as by kubectl -o yaml or -o json", ObjectLimit)

func (s Size) String() string { return fmt.Sprintf("%d MiB or %d values", s.Bytes>>20, s.Values) }

// Plus returns the sum of two sizes.
func (s Size) Plus(other Size) Size { return Size{s.Bytes + other.Bytes, s.Values + other.Values} }

// Exceeds reports whether either measure is above the limit's.
func (s Size) Exceeds(limit Size) bool { return s.Bytes > limit.Bytes || s.Values > limit.Values }

// Size needs no parser: each entry of a list or mapping takes one of these marks.
func (t Text) Size() Size {
	size := Size{Bytes: len(t.Bytes)}
	for _, mark := range []byte(",:-?[{") {
		size.Values += bytes.Count(t.Bytes, []byte{mark})
	}
	return size
}

// Document is a YAML document, or a JSON value.
type Document struct {
	JSON []byte
	// Aliased is what the document's aliases stand for.
	Aliased Size
	// Repeated has the keys that a YAML mapping repeats. The last value counts.
	Repeated []Error

	firstLine int
	tree      func() *yaml.Node
}

// Parse returns the documents that are not empty. Its error is an Error.
func (t Text) Parse() (documents []Document, err error) {
	size := t.Size()
	if size.Exceeds(ObjectLimit) {
		return nil, t.explain(Error{t.FirstLine, tooLarge})
	}
	// JSON needs the far slower YAML parser only to find a line. It is compacted
	// because indentation is half of a dump, and would be scanned several times.
	var compact bytes.Buffer
	if json.Compact(&compact, t.Bytes) == nil {
		tree := sync.OnceValue(func() *yaml.Node {
			root := &yaml.Node{Line: 1}
			_ = yaml.Load(t.Bytes, root) // Without a tree, everything is on the first line.
			return root
		})
		return []Document{{JSON: compact.Bytes(), firstLine: t.FirstLine, tree: tree}}, nil
	}
	c := converter{lineOffset: t.FirstLine - 1, expanded: size}
	for decoder := yaml.NewDecoder(bytes.NewReader(t.Bytes)); ; {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, t.explain(err)
		}
		document, err := c.document(&root)
		if err != nil {
			return nil, t.explain(err)
		}
		if string(document.JSON) != "null" {
			documents = append(documents, document)
		}
	}
}

var meantAsJSON = regexp.MustCompile(`\A[\s\[]*\{\s*"`)

// explain gives an error its line and its likely cause.
func (t Text) explain(err error) Error {
	lastLine := t.LineAt(len(bytes.TrimRight(t.Bytes, " \t\n")))
	fault, located := errors.AsType[Error](err)
	if syntax, ok := errors.AsType[*yaml.LoadError](err); ok {
		fault = Error{min(t.FirstLine+max(syntax.Mark.Line-1, 0), lastLine), "invalid YAML: " + syntax.Message}
	} else if !located {
		fault = Error{t.FirstLine, "invalid YAML in the document that starts here: " + err.Error()}
	}
	if meantAsJSON.Match(t.Bytes) {
		var err error
		for decoder := json.NewDecoder(bytes.NewReader(t.Bytes)); err == nil; {
			err = decoder.Decode(new(json.RawMessage))
		}
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			fault = Error{t.LineAt(int(syntax.Offset) - 1), "invalid JSON: " + err.Error()}
		} else if errors.Is(err, io.ErrUnexpectedEOF) {
			fault = Error{lastLine, "invalid JSON: the text ends in the middle of a value"}
		}
	}
	fault.Cause += t.Hint()
	return fault
}

// Line returns the file's line of the value at a path such as ".spec.ports[0].port",
// or of the nearest thing around it that exists.
func (d Document) Line(path string) int {
	root := d.tree()
	if root.Kind == yaml.DocumentNode {
		root = root.Content[0]
	}
	return d.firstLine - 1 + cmp.Or(lineOf(root, path), root.Line)
}

// lineOf follows path down from node. It returns 0 if not even the first step exists.
func lineOf(node *yaml.Node, path string) int {
	if node.Kind == yaml.SequenceNode {
		index, rest, _ := strings.Cut(strings.TrimPrefix(path, "["), "]")
		if i, err := strconv.Atoi(index); err == nil && i >= 0 && i < len(node.Content) {
			return cmp.Or(lineOf(node.Content[i], rest), node.Content[i].Line)
		}
		return 0
	}
	for i := 0; i+1 < len(node.Content); i += 2 {
		key := node.Content[i]
		// Keys may contain dots, so the path cannot be split beforehand.
		rest, ok := strings.CutPrefix(path, "."+key.Value)
		if ok && (rest == "" || rest[0] == '.' || rest[0] == '[') {
			return cmp.Or(lineOf(node.Content[i+1], rest), key.Line)
		}
	}
	return 0
}
