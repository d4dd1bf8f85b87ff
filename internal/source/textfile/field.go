package textfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	kjson "sigs.k8s.io/json"
)

// BadField is a value that does not fit its field.
type BadField struct {
	// Path is such as "spec.ports[0].port".
	Path  string
	Value json.RawMessage
	Err   error
}

// FindBadField narrows a failure to decode a document into a T down to the innermost
// value that causes it. The decoder's errors name no index or key of a map, and for
// times, durations and quantities not even a field.
func FindBadField[T any](document []byte) BadField {
	// A place is a value with the JSON around it that leads there, and nothing else.
	type place struct {
		path, before, after string
		value               json.RawMessage
	}
	decode := func(p place, value string) error {
		return kjson.UnmarshalCaseSensitivePreserveInts([]byte(p.before+value+p.after), new(T))
	}
	for at := (place{value: document}); ; {
		var inner []place
		var fields map[string]json.RawMessage
		var items []json.RawMessage
		if decode(at, "{}") == nil && json.Unmarshal(at.value, &fields) == nil {
			for _, key := range slices.Sorted(maps.Keys(fields)) {
				quoted, _ := json.Marshal(key) // A string always can be.
				before := fmt.Sprintf("%s{%s:", at.before, quoted)
				inner = append(inner, place{at.path + "." + key, before, "}" + at.after, fields[key]})
			}
		} else if decode(at, "[]") == nil && json.Unmarshal(at.value, &items) == nil {
			for i, item := range items {
				inner = append(inner, place{fmt.Sprintf("%s[%d]", at.path, i), at.before + "[", "]" + at.after, item})
			}
		}
		bad := slices.IndexFunc(inner, func(p place) bool { return decode(p, string(p.value)) != nil })
		if bad < 0 {
			return BadField{strings.TrimPrefix(at.path, "."), at.value, decode(at, string(at.value))}
		}
		at = inner[bad]
	}
}

// Expected says how the field's value must be written, if the error tells.
func (f BadField) Expected() string {
	if _, ok := errors.AsType[*time.ParseError](f.Err); ok {
		return "a time such as 2026-01-31T12:00:00Z"
	}
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](f.Err)
	if !ok {
		return ""
	}
	switch kind := mismatch.Type.Kind(); kind {
	case reflect.String:
		if strings.HasSuffix(mismatch.Field, "Period") || strings.HasSuffix(mismatch.Field, "Timeout") {
			return "a duration with its unit, such as 30s"
		}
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
		return "a whole number (" + kind.String() + "), without quotes"
	}
}
