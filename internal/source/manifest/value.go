package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	strictjson "sigs.k8s.io/json"

	"github.com/sluice/sluice/internal/source/textfile"
)

// value is a document or something in one, as JSON.
type value struct {
	file     string
	document textfile.Document
	// path leads from the document's root to the value, as in ".items[3]".
	path string
	json []byte
	// implied is the type of an item in a typed list, which names none itself.
	implied metav1.TypeMeta
}

// errorAt returns an error with the file and line of a field, such as "spec.ports[0].port".
func (v value) errorAt(field, format string, args ...any) error {
	line := v.document.Line(v.path + "." + field)
	return fileError(v.file, textfile.Error{Line: line, Cause: fmt.Sprintf(format, args...)})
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
		return h, v.errorAt("", "expected a Kubernetes object, but found %.40s; kubectl get needs -o yaml or -o json",
			v.json)
	}
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(v.json, &h); err != nil {
		return h, decodeError[header](v, err)
	}
	if h.Kind == "" && h.Items != nil {
		return h, v.errorAt("items", "this list has no kind; is the file cut short?")
	} else if h.Kind == "" {
		return h, v.errorAt("", "this object has no kind")
	}
	return h, nil
}

// decode fills object, and returns the fields that it has no place for.
func decode[T any](v value, object T) (unknown []string, err error) {
	problems, err := strictjson.UnmarshalStrict(v.json, object)
	if err != nil {
		return nil, decodeError[T](v, err)
	}
	for _, problem := range problems {
		field, ok := errors.AsType[strictjson.FieldError](problem)
		if !ok {
			return nil, v.errorAt("", "%v", problem)
		}
		path := field.FieldPath()
		if strings.HasPrefix(problem.Error(), "duplicate") {
			return nil, v.errorAt(path, "%v", problem)
		}
		unknown = append(unknown, path)
	}
	return unknown, nil
}

// decodeError words the failure to decode v as a T in the manifest's terms rather than Go's.
func decodeError[T any](v value, err error) error {
	bad := textfile.FindBadField[T](v.json)
	if bad.Expected() == "" {
		return v.errorAt(bad.Path, "%s: %v", bad.Path, err)
	}
	found := string(bad.Value)
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](bad.Err); ok {
		found = strings.NewReplacer("array", "a list", "object", "a mapping", "bool", "a boolean",
			"string", "a string", "number ", "", "number", "a number").Replace(mismatch.Value)
	}
	return v.errorAt(bad.Path, "%s: expected %s, but found %s", bad.Path, bad.Expected(), found)
}
