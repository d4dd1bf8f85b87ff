package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"sync"

	yamlv3 "go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/internal/source/textfile"
)

var newline = []byte("\n")

// piece is a part of a file that can be parsed by itself: a document, or an
// item of a large list.
type piece struct {
	file string
	// line is the file's line on which text starts.
	line   int
	text   []byte
	isJSON bool
	// implied is the type of an item in a typed list, which names none itself.
	implied metav1.TypeMeta
}

func (p piece) errorAtLine(line int, cause string) error {
	return fmt.Errorf("%s:%d: %.1000s", p.file, p.line+line-1, cause)
}

func (p piece) errorAtOffset(offset int, cause string) error {
	return p.errorAtLine(1+bytes.Count(p.text[:offset], newline), cause)
}

var (
	// plainYAML matches YAML whose first key or entry is at the margin.
	plainYAML   = regexp.MustCompile(`\A(?:(?:---)?[ \t]*(?:#.*)?\n)*(?:\w+:|-)\s`)
	meantAsJSON = regexp.MustCompile(`\A[\s\[]*\{\s*"`)
	yamlError   = regexp.MustCompile(`line (\d+): (.*)`)
)

// headSize is how much of a piece those are tried on, as they are slow.
const headSize = 64 << 10

func (p piece) head() []byte { return p.text[:min(len(p.text), headSize)] }

// convert parses a piece. YAML goes through kubectl's own parser, so that it
// means the same here.
func (p piece) convert() (v value, err error) {
	v = value{piece: p, weight: weigh(p.text), tree: sync.OnceValues(p.parse)}
	has := func(text string) bool { return bytes.Contains(p.text, []byte(text)) }
	switch {
	case !v.weight.fits(objectLimit):
		err = errHeavyObject
	case p.isJSON:
		// Indentation is half of a dump, and would be scanned several times.
		compact := bytes.NewBuffer(make([]byte, 0, len(p.text)))
		err = json.Compact(compact, p.text)
		v.json = compact.Bytes()
	case plainYAML.Match(p.head()) && !has("*") && !has("<<") && !has("\n...") && !has("\n%"):
		v.json, err = yaml.YAMLToJSONStrict(p.text)
	default:
		// That parser expands aliases without bound, takes the override of a
		// merged key for a repeat, and is silent about text after a document.
		var root *yamlv3.Node
		if root, err = v.tree(); err == nil {
			err = v.weight.addAliases(root)
		}
		if err == nil {
			v.json, err = yaml.YAMLToJSON(p.text)
		}
	}
	if err != nil {
		return v, textfile.WithHint(p.locate(err), p.text, p.line)
	}
	return v, nil
}

// parse returns the piece with the line of each value, and no alias expanded.
func (p piece) parse() (*yamlv3.Node, error) {
	var root, next yamlv3.Node
	decoder := yamlv3.NewDecoder(bytes.NewReader(p.text))
	err := decoder.Decode(&root)
	if err == nil {
		if err = decoder.Decode(&next); err == nil {
			err = fmt.Errorf(`line %d: a document must start with a plain "---"`, next.Line)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return &root, err
}

// locate gives an error of convert its line in the file.
func (p piece) locate(err error) error {
	if !p.isJSON && meantAsJSON.Match(p.head()) {
		var err error
		for decoder := json.NewDecoder(bytes.NewReader(p.text)); err == nil; {
			err = decoder.Decode(new(json.RawMessage))
		}
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return p.errorAtOffset(int(syntax.Offset)-1, "invalid JSON: "+err.Error())
		} else if errors.Is(err, io.ErrUnexpectedEOF) {
			return p.errorAtOffset(len(bytes.TrimRight(p.text, " \t\n")), "invalid JSON: the text ends in the middle of a value")
		}
	}
	match := yamlError.FindStringSubmatch(err.Error())
	if errors.Is(err, errHeavyObject) {
		return p.errorAtLine(1, err.Error())
	} else if match == nil {
		return p.errorAtLine(1, "invalid YAML in the document that starts here: "+strings.TrimPrefix(err.Error(), "yaml: "))
	}
	line, _ := strconv.Atoi(match[1])
	cause := match[2]
	if strings.HasPrefix(cause, "did not find expected") && !strings.HasSuffix(cause, "':'") {
		line++ // Here the parser counts from 0.
	} else if strings.HasSuffix(cause, "already set in map") {
		cause += ` (is a "---" missing between two objects?)`
	}
	return p.errorAtLine(min(line, 1+bytes.Count(bytes.TrimRight(p.text, "\n"), newline)), "invalid YAML: "+cause)
}
