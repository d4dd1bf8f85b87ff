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

	yamlv3 "go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// maxPieceSize bounds what is parsed in one go, as parsing YAML takes some
// thirty times the text's size. An API server stores no object above 3 MiB.
const maxPieceSize = 16 << 20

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
	return fmt.Errorf("%s:%d: %s", p.file, p.line+line-1, cause)
}

func (p piece) errorAtOffset(offset int, cause string) error {
	return p.errorAtLine(1+bytes.Count(p.text[:offset], []byte("\n")), cause)
}

// convert parses a piece. YAML goes through kubectl's own parser, so that it
// means the same here.
func (p piece) convert() (value, error) {
	v := value{piece: p, implied: p.implied}
	if len(p.text) > maxPieceSize {
		return v, p.errorAtLine(1, fmt.Sprintf("this object is larger than %d MiB; "+
			"a list of that size must be laid out as by kubectl -o yaml or -o json", maxPieceSize>>20))
	}
	if p.isJSON {
		// Indentation is half of a dump, and would be scanned several times.
		compact := bytes.NewBuffer(make([]byte, 0, len(p.text)))
		err := json.Compact(compact, p.text)
		v.json = compact.Bytes()
		return v, err
	}
	toJSON := yaml.YAMLToJSONStrict
	if bytes.Contains(p.text, []byte("<<:")) {
		toJSON = yaml.YAMLToJSON // Overriding a merged key would count as a duplicate.
	}
	var err error
	if v.json, err = toJSON(p.text); err == nil {
		err = p.checkNothingFollows()
	}
	if err != nil {
		return v, p.syntaxError(err)
	}
	return v, nil
}

// startsWithKey matches YAML whose first key is at the margin.
var startsWithKey = regexp.MustCompile(`\A(?:[ \t]*(?:#.*)?\n)*\w+:\s`)

// checkNothingFollows catches text after a closing brace, or indented less
// than the first line. The parser stops there without a word.
func (p piece) checkNothingFollows() error {
	if startsWithKey.Match(p.text) {
		return nil
	}
	decoder := yamlv3.NewDecoder(bytes.NewReader(p.text))
	for {
		if err := decoder.Decode(new(yamlv3.Node)); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

var yamlError = regexp.MustCompile(`line (\d+): (.*)`)

// slips are what copying and pasting leaves in a file. The parser stumbles over
// them some lines later, and its message does not name them.
var slips = []struct {
	pattern *regexp.Regexp
	cause   string
}{
	{regexp.MustCompile("(?m)^```"), "a Markdown fence (```) is not part of a manifest"},
	{regexp.MustCompile(`(?m)^ *//`), "neither YAML nor JSON has // comments"},
	{regexp.MustCompile(`(?m)^[ -]*(?:[\w./-]+:)?\x{A0}`), "a no-break space (U+00A0) stands where a space belongs"},
}

// syntaxError moves the parser's line number from the piece to the file.
func (p piece) syntaxError(err error) error {
	for _, slip := range slips {
		if at := slip.pattern.FindIndex(p.text); at != nil {
			return p.errorAtOffset(at[0], slip.cause)
		}
	}
	match := yamlError.FindStringSubmatch(err.Error())
	if match == nil {
		return p.errorAtLine(1, "invalid YAML in the document that starts here: "+strings.TrimPrefix(err.Error(), "yaml: "))
	}
	line, _ := strconv.Atoi(match[1])
	cause := match[2]
	if strings.HasPrefix(cause, "did not find expected") && !strings.HasSuffix(cause, "':'") {
		line++ // Here the parser counts from 0.
	}
	lines := bytes.Split(bytes.TrimRight(p.text, "\n"), []byte("\n"))
	line = min(line, len(lines))
	switch {
	case strings.HasSuffix(cause, "already set in map"):
		cause += ` (is a "---" missing between two objects?)`
	case bytes.HasPrefix(bytes.TrimLeft(lines[line-1], " "), []byte("\t")):
		cause += " (indent with spaces, not tabs)"
	}
	return p.errorAtLine(line, "invalid YAML: "+cause)
}
