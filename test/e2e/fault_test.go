package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/sluice/sluice/test/lab"
)

// wrap puts a script into dir that runs some shell code before a family's
// iptables-restore, which is "$real" there. Use dir as ProxyOptions.PathFirst.
func (w *world) wrap(dir string, family lab.Family, code string) {
	w.Helper()
	tool := w.backend.Tool(family, "-restore")
	path, err := exec.LookPath(tool)
	w.must(err)
	script := fmt.Sprintf("#!/bin/sh\nreal='%s'\n%s\nexec \"$real\" \"$@\"\n", path, code)
	upstreamsName := strings.Replace(tool, "-"+string(w.backend), "", 1)
	for _, name := range []string{tool, upstreamsName} {
		w.must(lab.WriteScript(filepath.Join(dir, name), script))
	}
}

// A fault makes a proxy's writes to one family fail while it is on.
type fault struct {
	w   *world
	dir string
}

func (w *world) newFault(family lab.Family) fault {
	w.Helper()
	f := fault{w, w.TempDir()}
	w.wrap(f.dir, family, fmt.Sprintf(`if [ -e '%s/on' ]; then echo 'injected fault' >&2; exit 4; fi`, f.dir))
	return f
}

func (f fault) on()  { f.w.must(os.WriteFile(filepath.Join(f.dir, "on"), nil, 0o600)) }
func (f fault) off() { f.w.must(os.Remove(filepath.Join(f.dir, "on"))) }
