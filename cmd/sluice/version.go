package main

import (
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/sluice/sluice/internal/ask/cli"
)

// version and commit are set by the linker: -X main.version=v1.2.3.
var version, commit string

func buildVersion() string { return cli.Version(version) }

func buildCommit() string {
	if info, ok := debug.ReadBuildInfo(); ok && commit == "" {
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				return setting.Value
			}
		}
	}
	return commit
}

// versionFlag is the value of --version. As in kube-proxy, "true" and "raw"
// print and exit, while a version replaces the one that is reported.
type versionFlag string

func (v *versionFlag) String() string { return string(*v) }

func (*versionFlag) Type() string { return "version" }

func (v *versionFlag) Set(text string) error {
	*v = versionFlag(text)
	if text != "true" && text != "false" && text != "raw" && !v.overrides() {
		return fmt.Errorf("must be true, false, raw or a version such as %s", buildVersion())
	}
	return nil
}

func (v *versionFlag) overrides() bool { return len(*v) > 1 && (*v)[0] == 'v' }

func (v *versionFlag) reported() string {
	if v.overrides() {
		return string(*v)
	}
	return buildVersion()
}

// print writes the version if the flag asks for that, and reports whether it did.
func (v *versionFlag) print(w io.Writer) bool {
	switch *v {
	case "true":
		fmt.Fprintln(w, "Sluice", buildVersion())
	case "raw":
		fmt.Fprintf(w, "Version: %s\nCommit: %s\nGo: %s\nPlatform: %s/%s\n", buildVersion(), buildCommit(),
			runtime.Version(), runtime.GOOS, runtime.GOARCH)
	default:
		return false
	}
	return true
}
