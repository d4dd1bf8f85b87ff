package compat

import (
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// layers is the order of the packages: each may import from its own layer and from
// those before it. A package belongs to the nearest folder around it that is listed.
var layers = [][]string{
	{"pkg/ipfamily", "pkg/report", "pkg/serving"},
	{"internal/shrink", "internal/budget", "internal/wakeup", "internal/httpserver"},
	{"internal/host/nfnetlink", "internal/host/sockets", "internal/host/cputime"},
	{"internal/host/localroute", "internal/host/direct"},
	{"internal/model"},
	{"internal/source"},
	{"internal/plan"},
	{"pkg/iptrestore", "pkg/nodeport"},
	{"internal/host"},
	{"internal/dataplane"},
	{"internal/reconciler"},
	{"internal/effects"},
	{"internal/ask"},
	{"pkg/proxier"},
	{"internal/config"},
	// These examine a proxy from outside, by its settings.
	{"internal/ask/running", "internal/ask/doctor", "internal/ask/compare"},
	{"internal/daemon"},
	{"cmd"},
}

// planeBlind packages work with any data plane, so they may import none.
var planeBlind = []string{
	"internal/reconciler", "internal/effects", "internal/ask/explain", "internal/ask/metrics", "pkg/proxier",
}

// layerOf returns -1 for a package that has no place.
func layerOf(name string) int {
	for ; name != "."; name = path.Dir(name) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, name) }); i >= 0 {
			return i
		}
	}
	return -1
}

func within(name string, folders ...string) bool {
	return slices.ContainsFunc(folders, func(folder string) bool { return strings.HasPrefix(name+"/", folder+"/") })
}

func TestImportsGoOneWay(t *testing.T) {
	// go test keeps a result until something changes that the test itself has opened.
	for _, tree := range []string{"../../cmd", "../../internal", "../../pkg"} {
		if err := filepath.WalkDir(tree, func(_ string, _ fs.DirEntry, err error) error { return err }); err != nil {
			t.Fatal(err)
		}
	}
	const format = `{{.ImportPath}} {{join .Imports " "}}`
	for _, line := range run(t, "../..", "list", "-f", format, "./cmd/...", "./internal/...", "./pkg/...") {
		words := strings.Fields(line)
		name := strings.TrimPrefix(words[0], module+"/")
		if layerOf(name) < 0 {
			t.Errorf("%s has no place in layers", name)
			continue
		}
		blind := within(name, planeBlind...) || name == "internal/dataplane"
		for _, imported := range words[1:] {
			imported, ours := strings.CutPrefix(imported, module+"/")
			switch {
			case ours && (layerOf(imported) < 0 || layerOf(imported) > layerOf(name)):
				t.Errorf("%s imports %s, which does not come before it", name, imported)
			case blind && (within(imported, "internal/dataplane/iptables") || strings.Contains(imported, "nftables")):
				t.Errorf("%s imports %s, which only one data plane may know", name, imported)
			}
		}
	}
}
