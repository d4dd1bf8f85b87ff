// Package compat checks that a program written against the release still builds
// and works, and that the packages keep to their places.
package compat

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

const module = "github.com/sluice/sluice"

func run(t *testing.T, dir string, args ...string) []string {
	t.Helper()
	var stderr strings.Builder
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Dir, command.Stderr, command.Env = dir, &stderr, append(os.Environ(), "GOPROXY=off", "CGO_ENABLED=0")
	out, err := command.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, stderr.String())
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// testdata/released.txt is what the program printed when built with the release.
func TestAProgramInAModuleOfItsOwn(t *testing.T) {
	dir, root := t.TempDir(), run(t, ".", "list", "-m", "-f", "{{.Dir}}")[0]
	err := errors.Join(
		os.CopyFS(dir, os.DirFS("testdata/embedder")),
		// The project's requirements, so that nothing has to be downloaded.
		os.WriteFile(filepath.Join(dir, "go.mod"), read(t, filepath.Join(root, "go.mod")), 0o600),
		os.WriteFile(filepath.Join(dir, "go.sum"), read(t, filepath.Join(root, "go.sum")), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	run(t, dir, "mod", "edit", "-module=example.com/embedder", "-require="+module+"@v0.0.0",
		"-replace="+module+"="+root)
	// The examples may use nothing that is closed to other modules. Running them takes privileges.
	for _, name := range []string{"proxier", "iptrestore"} {
		example := fstest.MapFS{"example_test.go": {Data: read(t, filepath.Join(root, "pkg", name, "example_test.go"))}}
		if err := os.CopyFS(filepath.Join(dir, name), example); err != nil {
			t.Fatal(err)
		}
		run(t, dir, "test", "-vet=off", "-c", "-o", os.DevNull, "./"+name)
	}
	printed := run(t, dir, "run", ".")
	for line := range strings.Lines(string(read(t, "testdata/released.txt"))) {
		line = strings.TrimSpace(line)
		if !slices.Contains(printed, line) {
			t.Errorf("it no longer prints %q", line)
		}
	}
}
