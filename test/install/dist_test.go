package install

import (
	"debug/buildinfo"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
)

const version = "v1.2.3-rc.1+build"

// TestDist builds only for this machine, and without -trimpath, so that it reuses
// the packages that the other tests have compiled.
func TestDist(t *testing.T) {
	dist := filepath.Join(t.TempDir(), "dist")
	build := exec.Command(root+"/hack/dist.sh", dist, version, "2026-01-02T03:04:05Z",
		"-ldflags=-s -w -X main.version="+version)
	build.Env = append(os.Environ(), "ARCHES="+runtime.GOARCH, "PLUGIN_SYSTEMS=linux",
		"CHART_IMAGE=registry.example/sluice")
	_, err := try(build)
	must(t, err)

	t.Run("checksums", func(t *testing.T) {
		check := exec.Command("sha256sum", "--check", "SHA256SUMS")
		check.Dir = dist
		out, err := try(check)
		must(t, err)
		same(t, "files: two archives, their SBOMs and the chart", strings.Count(out, ": OK\n"), 5)
	})
	t.Run("chart", func(t *testing.T) {
		ds := daemonSet(t, filepath.Join(dist, "sluice-"+version[1:]+".tgz"), "apiServer: {host: api}")
		same(t, "image", ds.Spec.Template.Spec.Containers[0].Image, "registry.example/sluice:v1.2.3-rc.1_build")
	})
	for _, program := range []string{"sluice", "kubectl-sluice"} {
		t.Run(program, func(t *testing.T) {
			name, dir := program+"-"+version+"-linux-"+runtime.GOARCH, t.TempDir()
			run(t, "tar", "-xf", filepath.Join(dist, name+".tar.gz"), "-C", dir)
			checkLinks(t, filepath.Join(dir, name))
			checkReadme(t, filepath.Join(dir, name))
			checkModules(t, filepath.Join(dir, name), program)
		})
	}
}

// checkReadme runs the README's commands that need no cluster.
func checkReadme(t *testing.T, dir string) {
	readme := read(t, dir, "README.md")
	script := exec.Command("sh", "-ec", strings.Join(regexp.MustCompile(`(?m)^\./.*`).FindAllString(readme, -1), "\n"))
	script.Dir = dir
	out, err := try(script)
	must(t, err)
	if !strings.Contains(out, version) || !strings.Contains(readme, version) {
		t.Errorf("%s is missing from the README or from what its commands print:\n%s", version, out)
	}
}

func checkModules(t *testing.T, dir, program string) {
	info, err := buildinfo.ReadFile(filepath.Join(dir, program))
	must(t, err)
	want := []string{"stdlib " + info.GoVersion}
	for _, dep := range info.Deps {
		want = append(want, dep.Path+" "+dep.Version)
	}
	var sbom struct {
		Components []struct{ Name, Version string }
	}
	must(t, json.Unmarshal([]byte(read(t, dir, "sbom.cdx.json")), &sbom))
	var got []string
	for _, c := range sbom.Components {
		got = append(got, c.Name+" "+c.Version)
	}
	same(t, "the SBOM's modules", got, want)

	notices := read(t, dir, "THIRD_PARTY_NOTICES")
	for _, phrase := range append(want, "Apache License", "The Go Authors") {
		if !strings.Contains(notices, phrase) {
			t.Errorf("the notices lack %q", phrase)
		}
	}
}

func TestEachBinaryLinksOnlyItsOwnPart(t *testing.T) {
	for _, c := range []struct{ program, system, unwanted string }{
		{"sluice", "linux", `internal/ask/fleet|client-go/kubernetes|auth/oidc`},
		{"kubectl-sluice", "darwin", `pkg/proxier|internal/host|netlink|client-go/kubernetes`},
	} {
		list := exec.Command("go", "list", "-deps", root+"/cmd/"+c.program)
		list.Env = append(os.Environ(), "GOOS="+c.system, "CGO_ENABLED=0")
		packages, err := try(list)
		must(t, err)
		same(t, "unwanted packages in "+c.program, regexp.MustCompile(c.unwanted).FindAllString(packages, -1), nil)
	}
}
