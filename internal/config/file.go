package config

import (
	"errors"
	"fmt"
	"io"
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
	kjson "sigs.k8s.io/json"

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
	text, err := textfile.Read(file, maxFileSize)
	if errors.Is(err, textfile.ErrTooLarge) {
		return nil, nil, errors.New("larger than 1 MiB, so not a configuration file")
	} else if err != nil {
		return nil, nil, err
	}
	documents, err := text.Parse()
	if err != nil {
		return nil, nil, err
	}
	var warnings []string
	for _, document := range documents {
		for _, key := range document.Repeated {
			warnings = append(warnings, key.Error())
		}
	}
	document, err := pickDocument(documents)
	if err != nil {
		return nil, nil, err
	}
	if len(documents) > 1 {
		warnings = append(warnings,
			fmt.Sprintf("the file has %d documents: only the first %s is read", len(documents), fileKind))
	}
	config := &v1alpha1.KubeProxyConfiguration{}
	ignored, err := kjson.UnmarshalStrict(document, config)
	if err != nil {
		return nil, nil, decodeError(document, err)
	}
	for _, key := range ignored {
		warnings = append(warnings, key.Error())
	}
	return config, warnings, nil
}

// pickDocument finds the proxy's document among those of a kubeadm file.
func pickDocument(documents []textfile.Document) ([]byte, error) {
	version := v1alpha1.SchemeGroupVersion.String()
	found := "the file is empty"
	for _, document := range documents {
		var meta metav1.TypeMeta
		switch err := kjson.UnmarshalCaseSensitivePreserveInts(document.JSON, &meta); {
		case err != nil:
			found = "the file is not a mapping with these keys"
		case meta.Kind == "ConfigMap":
			found = "this is the ConfigMap: give the file inside its data"
		case meta.Kind != fileKind:
			found = fmt.Sprintf("kind is %q", meta.Kind)
		case meta.APIVersion != version:
			return nil, fmt.Errorf("apiVersion: invalid value %q: must be %s", meta.APIVersion, version)
		default:
			return document.JSON, nil
		}
	}
	return nil, fmt.Errorf("want \"kind: %s\" and \"apiVersion: %s\", but %s", fileKind, version, found)
}

// decodeError names the key whose value cannot be decoded.
func decodeError(document []byte, err error) error {
	bad := textfile.FindBadField[v1alpha1.KubeProxyConfiguration](document)
	if expected := bad.Expected(); expected != "" {
		err = errors.New("must be " + expected)
	}
	return fmt.Errorf("%s: invalid value %s: %w", bad.Path, bad.Value, err)
}
