package manifest

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/internal/source/textfile"
	"github.com/sluice/sluice/test/scale/dataset"
)

const dumpServices = 10000

func writeDumps(b *testing.B) (paths map[string]string) {
	var yamlItems, jsonItems []string
	add := func(o object) {
		o.SetManagedFields(nil)
		yamlItems = append(yamlItems, item("", string(must(yaml.Marshal(o)))))
		jsonItems = append(jsonItems, string(must(json.MarshalIndent(o, "        ", "    "))))
	}
	for _, s := range dataset.Generate(dataset.Profile{Services: dumpServices, Endpoints: 15 * dumpServices}).Services {
		add(s.Object())
		add(s.Slices[0].Object())
	}
	paths = map[string]string{"yaml": filepath.Join(b.TempDir(), "dump"), "json": filepath.Join(b.TempDir(), "dump")}
	write(b, paths["yaml"], list(yamlItems...))
	write(b, paths["json"], `{"apiVersion": "v1", "items": [`+strings.Join(jsonItems, ",\n")+`], "kind": "List"}`)
	return paths
}

// BenchmarkDump reads what kubectl prints for 10,000 Services of 15 endpoints,
// and beside that with the library alone.
func BenchmarkDump(b *testing.B) {
	for name, path := range writeDumps(b) {
		values := textfile.Text{Bytes: must(os.ReadFile(path))}.Size().Values
		for reader, count := range map[string]func() int{
			"sluice":  func() int { r := must(Read([]string{path}, nil, "")); return r.Services + r.EndpointSlices },
			"library": func() int { return countWithLibrary(b, path) },
		} {
			b.Run(name+"/"+reader, func(b *testing.B) {
				b.SetBytes(must(os.Stat(path)).Size())
				defer reportPeakHeap(b)()
				for b.Loop() {
					if got := count(); got != 2*dumpServices {
						b.Fatalf("read %d objects", got)
					}
				}
				b.ReportMetric(float64(values), "values")
			})
		}
	}
}

// BenchmarkAliases reads files of many aliased documents up to their refusal.
func BenchmarkAliases(b *testing.B) {
	for name, text := range aliasedDocuments {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if _, err := read(text, ""); !errors.Is(err, errManyAliases) {
					b.Fatalf("got %v", err)
				}
			}
		})
	}
}

// countWithLibrary only cuts a list into its items, and decodes none of them.
func countWithLibrary(b *testing.B, path string) int {
	file := must(os.Open(path))
	defer file.Close()
	var list metav1.List
	check(b, utilyaml.NewYAMLOrJSONDecoder(file, 4096).Decode(&list))
	return len(list.Items)
}

// reportPeakHeap samples by how much the heap grows until stop is called.
func reportPeakHeap(b *testing.B) (stop func()) {
	heap := func() uint64 {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	runtime.GC()
	start, peak := heap(), uint64(0)
	ctx, cancel := context.WithCancel(b.Context())
	var sampler sync.WaitGroup
	sampler.Go(func() { wait.Until(func() { peak = max(peak, heap()) }, 10*time.Millisecond, ctx.Done()) })
	return func() {
		cancel()
		sampler.Wait()
		b.ReportMetric(float64(peak-start)/(1<<20), "peak-MiB")
	}
}
