package cli

import "runtime/debug"

// Version returns the version that the linker set. It falls back on what the Go
// tool recorded, as after go install.
func Version(linked string) string {
	if linked != "" {
		return linked
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "v0.0.0-dev"
}
