package manifest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/yaml"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/source/textfile"
)

const (
	service = `apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
  - port: 80
`
	slice = `apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
- port: 8080
endpoints:
- addresses: [10.244.0.5]
- addresses: [10.244.0.6]
  conditions:
    ready: false
`
	bom  = "\uFEFF"
	both = service + "---\n" + slice
	// bothState has the defaults: namespace, protocols and the slice's port name.
	bothState = `default/web [10.96.0.10] 80/tcp -> ""/tcp:8080 10.244.0.5 10.244.0.6(not ready)`
)

func nodeNamed(name string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Node\nmetadata:\n  name: %s\n  labels: "+
		"{topology.kubernetes.io/zone: zone-%[1]s}\n", name)
}

// state describes what an update leaves in an empty store.
func state(u *model.Update) string {
	store := model.NewStore()
	store.Apply(u)
	if !store.Complete() {
		return "incomplete"
	}
	var words []string
	add := func(format string, args ...any) { words = append(words, fmt.Sprintf(format, args...)) }
	for _, name := range slices.SortedFunc(store.Names(), model.CompareNames) {
		entry := store.Entry(name)
		add("%s %s %d/%s", name, entry.Service.ClusterIPs, entry.Service.Ports[0].Port, entry.Service.Ports[0].Protocol)
		if seconds := entry.Service.AffinitySeconds; seconds > 0 {
			add("affinity=%d", seconds)
		}
		for _, s := range entry.Slices {
			add("-> %q/%s:%d", s.Ports[0].Name, s.Ports[0].Protocol, s.Ports[0].Port)
			for _, e := range s.Endpoints {
				add("%s%s", e.Addr, map[bool]string{false: "(not ready)"}[e.Ready])
			}
		}
	}
	if node := store.Node(); node != nil {
		add("%s", node.Zone)
	}
	return strings.Join(words, " ")
}

func read(text, nodeName string) (*Result, error) {
	return Read([]string{Stdin}, strings.NewReader(text), nodeName)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func toJSON(text string) string { return string(must(yaml.YAMLToJSON([]byte(text)))) }

// item makes a document an entry of a sequence.
func item(indent, text string) string {
	return indent + "- " + strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n  "+indent) + "\n"
}

func list(items ...string) string {
	return "apiVersion: v1\nitems:\n" + strings.Join(items, "") + "kind: List\nmetadata:\n  resourceVersion: \"\"\n"
}

func untyped(text string) string { return strings.SplitN(text, "\n", 3)[2] }

func edit(text, old, replacement string) string {
	if !strings.Contains(text, old) {
		panic("no " + old)
	}
	return strings.Replace(text, old, replacement, 1)
}

// padding makes a list large enough to be read item by item, in five lines.
func padding(indent string) string {
	return item(indent, "apiVersion: v1\nkind: ConfigMap\ndata:\n  text: |\n    - "+strings.Repeat("x", largeList))
}

func TestFormsOfTheSameContent(t *testing.T) {
	utf16 := func(order unicode.Endianness, text string) string {
		return must(unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n")))
	}
	kubectl := list(item("", service), item("", slice))
	typed := "apiVersion: v1\nkind: ServiceList\nitems:\n" + item("", untyped(service))
	for name, text := range map[string]string{
		"documents":   both,
		"slice first": slice + "---\n" + service,
		"empty documents": "# head\n---\n---\n" + service + "--- # note\n\n# only a comment\n---\n" + slice +
			"---",
		"ends of documents":   "---\n" + service + "... # end\n" + slice + "...\n",
		"no last line feed":   strings.TrimSpace(both),
		"indented":            "  " + strings.ReplaceAll(service, "\n", "\n  ") + "\n---\n" + slice,
		"BOM and CRLF":        bom + strings.ReplaceAll(both, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(both, "\n", "\r"),
		"concatenated BOMs":   bom + service + bom + "---\n" + slice,
		"Latin-1 comment":     "# caf\xe9\n" + both,
		"PowerShell":          utf16(unicode.LittleEndian, kubectl),
		"UTF-16BE JSON":       utf16(unicode.BigEndian, toJSON(kubectl)),
		"List":                kubectl,
		"large List":          list(item("", service), "# note\n\n", padding(""), item("", slice)),
		"large indented List": list(item("  ", service), padding("  "), item("  ", slice)),
		"large typed list":    typed + padding("") + "---\n" + slice,
		"typed list":          typed + "---\n" + slice,
		"empty lists":         list() + "---\n" + toJSON(list()) + "\n---\n{kind: List, items: []}\n---\n" + both,
		"JSON List":           toJSON(kubectl),
		"JSON typed list":     toJSON(typed) + toJSON(slice),
		"JSON lines":          toJSON(service) + "\n" + toJSON(slice) + "\n",
		"JSON array":          "[" + toJSON(service) + ",\n\t" + toJSON(slice) + "]",
		"JSON documents":      toJSON(service) + "\n---\n" + toJSON(slice),
		"flow style": "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: " +
			"10.96.0.10, ports: [{port: 80},]}}\n---\n" + slice,
		"YAML 1.1 boolean":    edit(both, "false", "no"),
		"merge with override": edit(both, "- port: 80\n", "- <<: {port: 1}\n    port: 80\n"),
		"anchors": edit(edit(both, "name: web\n", "name: &n web\n  labels: {app: *n}\n"),
			"- addresses: [10.244.0.6]", "- <<: {addresses: [10.244.0.6]}"),
		"large JSON List":       toJSON(list(item("", service), padding(""), item("", slice))),
		"large JSON typed list": toJSON(slice) + toJSON(typed+padding("")),
		"large JSON array":      "[" + toJSON(service) + "," + toJSON(list(padding(""))) + "," + toJSON(slice) + "]",
		"only clusterIPs":       edit(both, "clusterIP: 10.96.0.10", "clusterIPs: [10.96.0.10]"),
		"leading zeros":         edit(both, "10.96.0.10", "010.096.0.10"),
		"an identical repeat":   both + "---\n" + service,
		"other kinds": both +
			"---\napiVersion: apps/v1\nkind: Deployment\n---\napiVersion: v1\nkind: Secret\n---\napiVersion: " +
			"v1\nkind: Endpoints\n---\napiVersion: v1\nkind: Pod",
		"another Service kind": both +
			"---\napiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\n",
	} {
		t.Run(name, func(t *testing.T) {
			result, err := read(text, "ours")
			if err != nil {
				t.Fatal(err)
			}
			got := state(result.Update)
			if got != bothState || len(result.Warnings) > 0 || result.Services != 1 || result.EndpointSlices != 1 {
				t.Errorf("got %s, %d Services, %d slices, warnings %q", got, result.Services, result.EndpointSlices,
					result.Warnings)
			}
		})
	}
}

func TestErrorsNameTheLineAndCause(t *testing.T) {
	prettyJSON := "{\n\t\"apiVersion\": \"v1\",\n\t\"kind\": \"List\",\n\t\"items\": [\n" + toJSON(slice) + ",\n" +
		strings.ReplaceAll(toJSON(service), ",", ",\n") + "\n]\n}\n"
	spec := func(lines string) string { return service + "  " + lines + "\n" }
	for _, c := range []struct{ text, want string }{
		{edit(both, "10.96.0.10", "10.96.0.300"),
			`:6: Service "default/web": spec.clusterIP: Invalid value: "10.96.0.300": must be an IP address`},
		{edit(both, "port: 80", "port: 70000"),
			`:8: Service "default/web": spec.ports[0].port: Invalid value: 70000: must be between 1 and 65535`},
		{edit(both, "port: 80", "prot: 80"), `(note the unknown field "spec.ports[0].prot")`},
		{edit(both, "name: web", "name: Web_1"), `:4: Service "default/Web_1": metadata.name: Invalid value`},
		{edit(both, "  name: web\n", ""), `:3: Service "default/": metadata.name: Required value`},
		{edit(both, "  ports:\n  - port: 80\n", ""), `:5: Service "default/web": spec.ports: Required value`},
		{spec("  protocol: tcp"),
			`:9: Service "default/web": spec.ports[0].protocol: Unsupported value: "tcp": supported values: "TCP"`},
		{spec("  nodePort: 30080"),
			`:9: Service "default/web": spec.ports[0].nodePort: Forbidden: needs type NodePort`},
		{spec("- port: 81"), `:8: Service "default/web": spec.ports[0].name: Required value`},
		{spec("  name: a\n  - {name: b, port: 80}"),
			`:10: Service "default/web": spec.ports[1].port: Duplicate value: "80/TCP"`},
		{spec("- port: \"81\""),
			`:9: spec.ports[1].port: expected a whole number (int32), without quotes, but found a string`},
		{spec("type: Nodeport"), `:9: Service "default/web": spec.type: Unsupported value`},
		{spec("externalTrafficPolicy: local"),
			`:9: Service "default/web": spec.externalTrafficPolicy: Unsupported value`},
		{spec("clusterIPs: [10.96.0.11]"), `must be the same as clusterIP`},
		{spec("clusterIPs: [10.96.0.10, 10.96.0.11]"), `only one address of each IP family`},
		{spec("externalIPs: [127.0.0.1]"), `:9: Service "default/web": spec.externalIPs[0]: Invalid value`},
		{spec("externalIPs: 192.0.2.1"), `:9: spec.externalIPs: expected a list, but found a string`},
		{spec("loadBalancerSourceRanges: [192.0.2.1]"), `must be a CIDR`},
		{spec("sessionAffinity: ClientIP\n  sessionAffinityConfig: {clientIP: {timeoutSeconds: 0}}"),
			`:10: Service "default/web": spec.sessionAffinityConfig.clientIP.timeoutSeconds: Invalid`},
		{spec("selector: {app.example.com/version: 1}"),
			`:9: spec.selector.app.example.com/version: expected a string (put it in quotes), but found a number`},
		{edit(both, "10.244.0.6", `"fd00::6"`),
			`:21: EndpointSlice "default/web-1": endpoints[1].addresses[0]: ` +
				`Invalid value: "fd00::6": must be an IPv4 address`},
		{edit(both, "addressType: IPv4\n", ""), `:10: EndpointSlice "default/web-1": addressType: Required value`},
		{edit(both, "k8s.io/v1", "k8s.io/v1beta1"), `:10: kind EndpointSlice needs apiVersion "discovery.k8s.io/v1"`},
		{edit(both, "kind: Service", "kind: service"), `:2: unknown kind "service"; did you mean Service?`},
		{edit(both, "kind: EndpointSlice\n", ""), `:10: this object has no kind`},
		{nodeNamed("ours") + "spec: {podCIDR: 10.244.0.0}", `:7: Node "ours": spec.podCIDRs[0]: Invalid value`},
		{edit(service, "- port: 80\n", "- <<: {port: 1}\n    port: 80\n    port: 81\n"),
			`:10: invalid YAML: key "port" already set in map`},
		{"# <<: in a comment\n" + service + slice, `:10: invalid YAML: key "apiVersion" already set in map`},
		{service + "----\n", "invalid Yaml document separator"},
		{"---\n---\n---\n# note\n---\n" + edit(service, "80", "0"), `:13: Service "default/web": spec.ports[0].port`},
		{"[\n" + toJSON(list(padding(""))) + ",\n\n" + toJSON(edit(service, "80", "0")) + "]",
			`:4: Service "default/web": spec.ports[0].port`},
		{"kind: Secret\ndata: &a [*a]", `anchor 'a' value contains itself`},
		{service + slice, `:9: invalid YAML: key "apiVersion" already set in map (is a "---" missing`},
		{edit(both, "  name: web-1", "\tname: web-1"),
			`:13: invalid YAML: found character that cannot start any token (line 13 is indented with a tab`},
		{edit(both, "  labels:", " labels:"), `:14: invalid YAML: did not find expected key`},
		{"  kind: Secret\n" + service, `invalid YAML: did not find expected <document start>`},
		{edit(both, "kind: Service", "kind: Ｓｅｒｖｉｃｅ"), `:2: "Ｓｅｒｖｉｃｅ" cannot be the name of a kind`},
		{edit(both, "kind: Service", "kind:\u00a0Service"), `(line 2 has a non-breaking space`},
		{"```yaml\n" + both + "```\n", `(line 1 is a Markdown fence`},
		{"// note\n" + prettyJSON, `(line 1 is a // comment`},
		{edit(both, "port: 80", "port: 80.5"),
			`:8: spec.ports[0].port: expected a whole number (int32), without quotes, but found 80.5`},
		{edit(both, "name: web", "name: web\n  creationTimestamp: yesterday"),
			`:5: metadata.creationTimestamp: expected a time such as`},
		{"k\x00i\x00n\x00d\x00", `:1: control character '\x00'; save this as plain UTF-8 text`},
		{"%YAML 1.2\n---\n" + both, `(line 1 is a directive: remove it)`},
		{service + "--- !!map\n" + slice, "invalid Yaml document separator: !!map"},
		{edit(both, "name: web", "name: {{ .Name }}"), `:4: invalid YAML: a key must be text; is this a template`},
		{edit(both, "- port: 80", "- <<: 80"), `:8: invalid YAML: only mappings can be merged`},
		{edit(both, "port: 80", "port: 80\n    targetPort: [80]"), `:9: spec.ports[0].targetPort: expected`},
		{edit(list(item("", service)), "List", "LIST"), `:11: unknown kind "LIST"; a list's kind ends in List`},
		{both + "\x00\x00", `:24: control character '\x00'`},
		{"NAME  TYPE\nweb  ClusterIP\n", `:1: expected a Kubernetes object, but found "NAME  TYPE web  ClusterIP"`},
		{"apiVersion: v1\nitems:\n" + item("", service), `:2: this list has no kind; is the file cut short?`},
		{"apiVersion: v1\nitems:\n" + item("", service) + padding(""), `:2: this list has no kind`},
		{list(item("", slice), item("", edit(service, "80", "0"))), `:24: Service "default/web": spec.ports[0].port`},
		{list(item("", slice), padding(""), item("", edit(service, "80", "0"))),
			`:29: Service "default/web": spec.ports[0].port`},
		{list(padding(""), item("", edit(service, "name: web", "name: a: b"))),
			`:11: invalid YAML: mapping values are not allowed`},
		{edit(prettyJSON, `"port":80}`, `"port":0}`), `:10: Service "default/web": spec.ports[0].port`},
		{edit(prettyJSON, `"kind":"Service",`, `"kind":"Service"`),
			`:8: invalid JSON: invalid character '"' after object key:value pair`},
		{edit(prettyJSON, `"port":80}`, `"port":80,"port":81}`), `:10: duplicate field "spec.ports[0].port"`},
		{toJSON(service) + "\n" + toJSON(slice)[:50], `:2: invalid JSON: the text ends in the middle of a value`},
		{"kind: Secret\ndata: " + strings.Repeat("x", textfile.ObjectLimit.Bytes),
			`:1: this object is larger than 16 MiB`},
	} {
		_, err := read(c.text, "ours")
		if err == nil || !strings.HasPrefix(err.Error(), "<stdin>:") || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got  %v\nwant %s", err, c.want)
		}
	}
}

func TestWarnings(t *testing.T) {
	for _, c := range []struct{ text, state, warning string }{
		{service + "  sesionAffinity: ClientIP\n", "default/web [10.96.0.10] 80/tcp",
			`<stdin>:9: Service "default/web": unknown field "spec.sesionAffinity" is ignored`},
		{service + "---\n" + service + "  sessionAffinity: ClientIP\n",
			"default/web [10.96.0.10] 80/tcp affinity=10800",
			`<stdin>:13: Service "default/web" replaces its earlier definition in <stdin>`},
		{edit(service, "  clusterIP: 10.96.0.10\n", ""), "",
			`<stdin>:5: Service "default/web" has no clusterIP, so it gets no rules`},
		{service + "  type: NodePort\n", "default/web [10.96.0.10] 80/tcp",
			`<stdin>:8: Service "default/web" has no nodePort for port 80, and none is allocated`},
		{edit(slice, "service-name", "service"), "",
			`<stdin>:5: EndpointSlice "default/web-1" has no label kubernetes.io/service-name, ` +
				`so it belongs to no Service`},
		{"apiVersion: v1\nkind: Endpoints\n", "",
			"Endpoints objects are not read; supply EndpointSlices (kubectl get endpointslices)"},
	} {
		result := must(read(c.text, "ours"))
		diff := cmp.Diff([]string{c.state, c.warning}, append([]string{state(result.Update)}, result.Warnings...))
		if diff != "" {
			t.Error(diff)
		}
	}
	warnings := must(read(strings.Repeat(service+"typo: 1\n---\n", maxWarnings+5), "")).Warnings
	if len(warnings) != maxWarnings+1 || warnings[maxWarnings] != "5 more warnings are not shown" {
		t.Errorf("warnings are not capped: %q", warnings)
	}
}

func TestChoiceOfNode(t *testing.T) {
	three := nodeNamed("a") + nodeNamed("b") + nodeNamed("c")
	for _, c := range []struct{ text, nodeName, want string }{
		{three, "b", "b"}, {three, "d", ""}, {three, "", ""}, {nodeNamed("a"), "", "a"}, {nodeNamed("a"), "b", ""},
	} {
		result := must(read(c.text, c.nodeName))
		if zone := strings.TrimPrefix(state(result.Update), "zone-"); zone != c.want || result.NodeName != c.want {
			t.Errorf("%q among %d Nodes: got %q in zone %q, want %q", c.nodeName, result.Nodes, result.NodeName, zone,
				c.want)
		}
	}
}

func write(t testing.TB, path, text string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(text), 0o644))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestFolder(t *testing.T) {
	dir := t.TempDir()
	if _, err := Read([]string{dir}, nil, ""); err == nil || !strings.Contains(err.Error(), "has no .yaml") {
		t.Errorf("an empty folder gave %v", err)
	}
	write(t, dir+"/a.YML", service)
	write(t, dir+"/b.json", toJSON(slice))
	write(t, dir+"/empty.yaml", "")
	for _, ignored := range []string{
		"README.md", "a.yaml~", ".a.yaml.swp", "#a.yaml#", "._a.yaml", "a.yaml.tmp", "old.yaml/a.yaml",
	} {
		write(t, filepath.Join(dir, ignored), "{broken")
	}
	check(t, os.Symlink("nowhere", dir+"/dangling.yaml"))
	if got := state(must(Read([]string{dir}, nil, "")).Update); got != bothState {
		t.Errorf("got %s", got)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestSizeLimit(t *testing.T) {
	path := filepath.Join(t.TempDir(), "huge.yaml")
	write(t, path, "")
	check(t, os.Truncate(path, 1<<40))
	for path, stdin := range map[string]io.Reader{path: nil, Stdin: endless{}} {
		if _, err := Read([]string{path}, stdin, ""); err == nil || !strings.Contains(err.Error(), "limit of 512 MiB") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

// numbered repeats a format with each number below count.
func numbered(format string, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

// aliasedDocuments are small files whose documents each stay within the limit of one object.
var aliasedDocuments = map[string]string{
	"values": strings.Repeat("---\nkind: Secret\na: &a ["+strings.Repeat("1,", 1000)+"]\n"+
		"b: ["+strings.Repeat("*a,", 90)+"]\n", 1000),
	"bytes": strings.Repeat("---\nkind: Secret\na: &a "+strings.Repeat("<", 10_000)+"\n"+
		"b: ["+strings.Repeat("*a,", 1500)+"]\n", 100),
	"endpoints": strings.Repeat("---\n"+slice+"- &e {addresses: [10.244.0.7]}\n"+strings.Repeat("- *e\n", 5000), 1000),
}

// floods are files within the size limit that would take gigabytes or minutes
// to parse, each with its refusal.
func floods() map[string]struct{ text, want string } {
	const heavy, many = "this object is larger than 16 MiB or 500000 values", "more than 250000 documents"
	aliases := func(count int) string {
		return "kind: Secret\na: &a " + strings.Repeat("x", 100_000) + "\nb: [" + strings.Repeat("*a,", count) + "]\n"
	}
	doubling := "kind: Secret\na0: &a0 [x]\n"
	for i := range 100 {
		doubling += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	tiny := strings.Repeat("0,", 15<<19)
	return map[string]struct{ text, want string }{
		"aliases of a long string": {aliases(20_000), heavy},
		"aliases of aliases":       {doubling, heavy},
		"aliased documents":        {aliasedDocuments["values"], "its YAML aliases stand for more than 32 MiB"},
		"separators":               {strings.Repeat("---\n", 10<<20), many},
		"keys":                     {service + numbered("k%d: 1\n", 500_000), heavy},
		"JSON keys":                {`{"kind":"Secret",` + numbered(`"k%d":1,`, 500_000) + `"a":1}`, heavy},
		"tiny YAML values":         {"kind: Secret\ndata: [" + tiny + "]", heavy},
		"tiny YAML items":          {list(strings.Repeat("- ~\n", 15<<18)), many},
		"tiny JSON items":          {`{"kind":"List","items":[` + tiny + "0]}", many},
		"tiny JSON documents":      {strings.Repeat("[]", 15<<19), many},
		"nested lists": {strings.Repeat("[", 9000) + strings.Repeat("]", 9000),
			"expected a list of objects"},
		"addresses": {service + "  externalIPs: [" + strings.Repeat("192.0.2.1,", 20_001) + "]",
			"spec.externalIPs: Too many"},
		"a long kind": {"kind: " + strings.Repeat("x", 1<<20), "xxx"},
	}
}

func TestFloodsAreRefused(t *testing.T) {
	for name, c := range floods() {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := read(c.text, "")
		runtime.ReadMemStats(&after)
		if err == nil || !strings.Contains(err.Error(), c.want) || len(err.Error()) > 1100 {
			t.Errorf("%s: got %.200v, want %q in a short message", name, err, c.want)
		}
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 512<<20 {
			t.Errorf("%s: the refusal allocated %d MiB", name, allocated>>20)
		}
	}
}

func TestAliasesCountTowardsTheFilesLimit(t *testing.T) {
	defer func(limit textfile.Size) { fileLimit = limit }(fileLimit)
	fileLimit.Bytes = 1 << 20
	document := "---\nkind: Secret\na: &a " + strings.Repeat("x", 1000) + "\nb: [" + strings.Repeat("*a,", 100) + "]\n"
	must(read(strings.Repeat(document, 9), ""))
	if _, err := read(strings.Repeat(document, 11), ""); !errors.Is(err, errLargeFile) {
		t.Errorf("got %v", err)
	}
}

func FuzzRead(f *testing.F) {
	for _, text := range []string{
		both, list(item("", service)), toJSON(list(item("", slice))), nodeNamed("a"), "[1]", `{"items":`,
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		_, err := Read([]string{Stdin}, bytes.NewReader(data), "")
		if err != nil && !strings.HasPrefix(err.Error(), "<stdin>:") {
			t.Errorf("the error names no file: %v", err)
		}
	})
}
