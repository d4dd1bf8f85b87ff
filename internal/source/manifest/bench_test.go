package manifest

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/test/scale/dataset"
)

// BenchmarkDump reads what kubectl prints for 10,000 Services of 15 endpoints.
func BenchmarkDump(b *testing.B) {
	var yamlItems, jsonItems []string
	add := func(o object) {
		o.SetManagedFields(nil)
		yamlItems = append(yamlItems, item("", string(must(yaml.Marshal(o)))))
		jsonItems = append(jsonItems, string(must(json.MarshalIndent(o, "        ", "    "))))
	}
	cluster := dataset.Generate(dataset.Profile{Services: 10000, Endpoints: 150000})
	for _, s := range cluster.Services {
		add(s.Object())
		add(s.Slices[0].Object())
	}
	for name, text := range map[string]string{
		"yaml": list(yamlItems...),
		"json": `{"apiVersion": "v1", "items": [` + strings.Join(jsonItems, ",\n") + `], "kind": "List"}`,
	} {
		path := filepath.Join(b.TempDir(), "dump")
		write(b, path, text)
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(text)))
			for b.Loop() {
				if result := must(Read([]string{path}, nil, "")); result.EndpointSlices != len(cluster.Services) {
					b.Fatalf("read %d slices", result.EndpointSlices)
				}
			}
		})
	}
}
