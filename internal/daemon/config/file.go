package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	yamlv2 "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding/unicode"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/internal/source/textfile"
)

// maxFileSize is the most that a ConfigMap holds.
const maxFileSize = 1 << 20

func readFile(path string) (*v1alpha1.KubeProxyConfiguration, []string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, errors.Unwrap(err) // The caller names the file.
	}
	defer file.Close()
	return Decode(file)
}

// Decode reads a KubeProxyConfiguration, with neither defaults nor validation.
// The warnings name the keys that it ignored.
func Decode(file io.Reader) (*v1alpha1.KubeProxyConfiguration, []string, error) {
	text, err := readText(file)
	if err != nil {
		return nil, nil, err
	}
	documents, warnings, err := splitDocuments(text)
	if err != nil {
		return nil, nil, textfile.WithHint(err, text, 1)
	}
	document, err := pickDocument(documents)
	if err != nil {
		return nil, nil, err
	}
	if len(documents) > 1 {
		warnings = append(warnings, fmt.Sprintf("the file has %d documents: only the first %s is read", len(documents), fileKind))
	}
	config := &v1alpha1.KubeProxyConfiguration{}
	ignored, err := kjson.UnmarshalStrict(document, config)
	if err != nil {
		return nil, nil, blameField(nil, document, err)
	}
	for _, key := range ignored {
		warnings = append(warnings, key.Error())
	}
	return config, warnings, nil
}

// readText returns a file as UTF-8, whichever byte order mark it has.
func readText(file io.Reader) ([]byte, error) {
	text, err := textfile.Read(file, unicode.UTF8, maxFileSize)
	switch {
	case errors.Is(err, textfile.ErrTooLarge):
		return nil, errors.New("larger than 1 MiB, so not a configuration file")
	case err != nil:
		return nil, err
	case bytes.IndexByte(text, 0) >= 0:
		return nil, errors.New("holds NUL bytes: save it as UTF-8 text")
	}
	return text, nil
}

// splitDocuments returns each document that is not empty as JSON. It parses
// YAML 1.1 as kube-proxy does, where "yes" is true and the last duplicate wins.
func splitDocuments(text []byte) (documents []json.RawMessage, duplicates []string, err error) {
	if json.Valid(text) {
		return []json.RawMessage{text}, nil, nil
	}
	lenient, strict := yamlv2.NewDecoder(bytes.NewReader(text)), yamlv2.NewDecoder(bytes.NewReader(text))
	strict.SetStrict(true)
	for {
		var tree any
		if err := lenient.Decode(&tree); errors.Is(err, io.EOF) {
			return documents, duplicates, nil
		} else if err != nil {
			return nil, nil, err
		}
		if repeated, ok := errors.AsType[*yamlv2.TypeError](strict.Decode(new(any))); ok {
			duplicates = append(duplicates, repeated.Errors...)
		}
		if tree == nil {
			continue
		}
		single, err := yamlv2.Marshal(tree)
		if err != nil {
			return nil, nil, err
		}
		document, err := yaml.YAMLToJSON(single)
		if err != nil {
			return nil, nil, err
		}
		documents = append(documents, document)
	}
}

// pickDocument finds the proxy's document among those of a kubeadm file.
func pickDocument(documents []json.RawMessage) (json.RawMessage, error) {
	version := v1alpha1.SchemeGroupVersion.String()
	found := "the file is empty"
	for _, document := range documents {
		var meta metav1.TypeMeta
		switch err := kjson.UnmarshalCaseSensitivePreserveInts(document, &meta); {
		case err != nil:
			found = "the file is not a mapping with these keys"
		case meta.Kind == "ConfigMap":
			found = "this is the ConfigMap: give the file inside its data"
		case meta.Kind != fileKind:
			found = fmt.Sprintf("kind is %q", meta.Kind)
		case meta.APIVersion != version:
			return nil, fmt.Errorf("apiVersion: invalid value %q: must be %s", meta.APIVersion, version)
		default:
			return document, nil
		}
	}
	return nil, fmt.Errorf("want \"kind: %s\" and \"apiVersion: %s\", but %s", fileKind, version, found)
}

// blameField narrows a decoding error down to the innermost key that causes it,
// because the errors of durations and quantities name no field.
func blameField(path []string, value json.RawMessage, err error) error {
	var children map[string]json.RawMessage
	if json.Unmarshal(value, &children) == nil && decodeAt(path, json.RawMessage("{}")) == nil {
		for _, key := range slices.Sorted(maps.Keys(children)) {
			child := append(slices.Clone(path), key)
			if err := decodeAt(child, children[key]); err != nil {
				return blameField(child, children[key], err)
			}
		}
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("must be %s", describeType(mismatch))
	}
	return fmt.Errorf("%s: invalid value %s: %w", strings.Join(path, "."), value, err)
}

// decodeAt decodes a document that has nothing but value, at path.
func decodeAt(path []string, value json.RawMessage) (err error) {
	for _, key := range slices.Backward(path) {
		if value, err = json.Marshal(map[string]json.RawMessage{key: value}); err != nil {
			return err
		}
	}
	return kjson.UnmarshalCaseSensitivePreserveInts(value, &v1alpha1.KubeProxyConfiguration{})
}

func describeType(mismatch *json.UnmarshalTypeError) string {
	if strings.HasSuffix(mismatch.Field, "Period") || strings.HasSuffix(mismatch.Field, "Timeout") {
		return "a duration with its unit, such as 30s"
	}
	return textfile.Describe(mismatch.Type)
}
