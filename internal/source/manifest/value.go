package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	yamlv3 "go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	strictjson "sigs.k8s.io/json"

	"github.com/sluice/sluice/internal/source/textfile"
)

// value is something in a piece, as JSON. Its lines are worked out only when
// a message needs one.
type value struct {
	piece
	weight weight
	// tree parses the piece, once.
	tree func() (*yamlv3.Node, error)
	// path leads from the piece's root to the value, as in ".items[3]".
	path string
	json []byte
}

// header is what tells objects and lists apart.
type header struct {
	metav1.TypeMeta
	Metadata struct {
		Name json.RawMessage `json:"name"`
	} `json:"metadata"`
	Items json.RawMessage `json:"items"`
}

// itemType returns the type that a list implies for its items, and whether h
// is a list at all.
func (h header) itemType() (metav1.TypeMeta, bool) {
	kind, isList := strings.CutSuffix(h.Kind, "List")
	if kind == "" {
		return metav1.TypeMeta{}, isList
	}
	return metav1.TypeMeta{APIVersion: h.APIVersion, Kind: kind}, isList
}

func (v value) header() (header, error) {
	h := header{TypeMeta: v.implied}
	if v.json[0] != '{' {
		return h, v.errorAt("", fmt.Sprintf("expected a Kubernetes object, but found %.40s; "+
			"kubectl get needs -o yaml or -o json", v.json))
	}
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(v.json, &h); err != nil {
		return h, v.decodeError(err)
	}
	if h.Kind == "" && h.Items != nil {
		return h, v.errorAt("items", "this list has no kind; is the file cut short?")
	} else if h.Kind == "" {
		return h, v.errorAt("", "this object has no kind")
	}
	return h, nil
}

// decode fills object, and returns the fields that it has no place for.
func (v value) decode(object runtime.Object) (unknown []string, err error) {
	problems, err := strictjson.UnmarshalStrict(v.json, object)
	if err != nil {
		return nil, v.decodeError(err)
	}
	for _, problem := range problems {
		fieldErr, ok := errors.AsType[strictjson.FieldError](problem)
		if !ok {
			return nil, v.decodeError(problem)
		}
		if strings.HasPrefix(problem.Error(), "duplicate") {
			return nil, v.errorAt(fieldErr.FieldPath(), problem.Error())
		}
		unknown = append(unknown, fieldErr.FieldPath())
	}
	return unknown, nil
}

// decodeError words a type error in the manifest's terms rather than Go's.
func (v value) decodeError(err error) error {
	if timeErr, ok := errors.AsType[*time.ParseError](err); ok {
		path := pathAt(v.json, int64(bytes.Index(v.json, []byte(strconv.Quote(timeErr.Value)))+1))
		return v.errorAt(path, fmt.Sprintf("%s: expected a time such as 2026-01-31T12:00:00Z, but found %q", path, timeErr.Value))
	}
	typeErr, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return v.errorAt("", err.Error())
	}
	path := pathAt(v.json, typeErr.Offset)
	if name := typeErr.Field[strings.LastIndex(typeErr.Field, ".")+1:]; !strings.Contains(path, name) {
		path = typeErr.Field // A type that decodes itself counts from its own start.
	}
	found := strings.NewReplacer("array", "a list", "object", "a mapping", "bool", "a boolean",
		"string", "a string", "number ", "", "number", "a number").Replace(typeErr.Value)
	return v.errorAt(path, fmt.Sprintf("%s: expected %s, but found %s", path, textfile.Describe(typeErr.Type), found))
}

// pathAt returns the path of the JSON value that reaches offset.
func pathAt(text []byte, offset int64) string {
	decoder := json.NewDecoder(bytes.NewReader(text))
	var search func() (string, bool)
	search = func() (string, bool) {
		token, err := decoder.Token()
		if err != nil || decoder.InputOffset() >= offset {
			return "", true
		}
		if _, opens := token.(json.Delim); !opens {
			return "", false
		}
		for i := 0; decoder.More(); i++ {
			step := fmt.Sprintf("[%d]", i)
			if token == json.Delim('{') {
				key, _ := decoder.Token()
				step = fmt.Sprint(".", key)
			}
			if rest, ok := search(); ok {
				return step + rest, true
			}
		}
		_, err = decoder.Token()
		return "", err != nil
	}
	path, _ := search()
	return strings.TrimPrefix(path, ".")
}

// errorAt returns an error with the file and line of a field, such as
// "spec.ports[0].port", or of the nearest thing around it that exists.
func (v value) errorAt(field, cause string) error {
	line := 1
	if root, err := v.tree(); err == nil && len(root.Content) > 0 {
		line = lineOf(root.Content[0], root.Content[0].Line, v.path+"."+field)
	}
	return v.errorAtLine(line, cause)
}

// lineOf follows path down from node, which is introduced on the given line.
func lineOf(node *yamlv3.Node, line int, path string) int {
	if node.Kind == yamlv3.SequenceNode {
		index, rest, _ := strings.Cut(strings.TrimPrefix(path, "["), "]")
		if i, err := strconv.Atoi(index); err == nil && i < len(node.Content) {
			return lineOf(node.Content[i], node.Content[i].Line, rest)
		}
		return line
	}
	for i := 0; i+1 < len(node.Content); i += 2 {
		key := node.Content[i]
		// Keys may contain dots, so the path cannot be split beforehand.
		if rest, ok := strings.CutPrefix(path, "."+key.Value); ok && (rest == "" || rest[0] == '.' || rest[0] == '[') {
			return lineOf(node.Content[i+1], key.Line, rest)
		}
	}
	return line
}
