package textfile

import (
	"encoding/json"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"
)

// sigs.k8s.io/yaml is what kubectl and kube-proxy read YAML with.
func TestYAMLMeansWhatItDoesToKubectl(t *testing.T) {
	for _, text := range []string{
		"[yes, No, ON, off, y, N, yEs, true, False, 'yes', \"no\", !!str on, !!bool yes]",
		"[~, null, Null, '', NULL, nil]",
		"[0, -1, +1, 010, 0o17, 0x1F, 0b11, 1_000, 08, 1e3, 1.5, .5, 80.0, 1:30, 10.96.0.10, 18446744073709551615]",
		"[2026-01-31, 2026-01-31T12:00:00Z, 2026-01-31 12:00:00, 30s, <<, =]",
		"[!!int '80', !!float 1, !!str 80, !!binary aGk=, !mine text, !!null '']",
		"{80: a, 1.5: b, yes: c, 'no': d, 0x10: e, '<<': f}",
		"a: |\n  yes\nb: >-\n  no\nc:\nd: \"\\u00e9\\t\"",
		"a: 1\na: 2",
		"base: &b {x: 1, z: 1}\nfirst: {<<: *b, x: 2}\nlast: {x: 2, <<: *b}\nlist: {<<: [{x: 3}, *b]}",
		"a: &n name\n*n : [*n, &l [1], *l]",
		"%YAML 1.1\n--- !!map\na: 1\n...\n",
	} {
		var want, got any
		if err := yaml.Unmarshal([]byte(text), &want); err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		documents, err := Text{[]byte(text), 1}.Parse()
		if err != nil || len(documents) != 1 {
			t.Errorf("%s: %d documents, error %v", text, len(documents), err)
			continue
		}
		if err := json.Unmarshal(documents[0].JSON, &got); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-kubectl +ours):\n%s", text, diff)
		}
	}
}
