package doctor

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/daemon/config"
)

// proxyProcess is a running Sluice or kube-proxy, possibly in a container.
type proxyProcess struct {
	procfs.Proc
	flags *pflag.FlagSet
}

// asProxy recognises a proxy by its command line, which other commands of the
// same binary and one-off runs such as --cleanup do not pass for.
func asProxy(p procfs.Proc) (proxyProcess, bool) {
	args, err := p.CmdLine()
	if err != nil || len(args) == 0 {
		return proxyProcess{}, false
	}
	if name := filepath.Base(args[0]); name != "sluice" && name != "kube-proxy" {
		return proxyProcess{}, false
	}
	options, flags := config.NewOptions(), pflag.NewFlagSet("proxy", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsAllowlist.UnknownFlags = true // It may be a later release.
	options.AddFlags(flags)
	ok := flags.Parse(args[1:]) == nil && flags.NArg() == 0 && !options.Cleanup && !options.InitOnly
	return proxyProcess{p, flags}, ok
}

func isProxy(p procfs.Proc) bool {
	_, ok := asProxy(p)
	return ok
}

// findProxy returns the proxy of this network namespace. Its kubeconfig will
// be trusted, so another user's process of that name does not count.
func findProxy() (proxyProcess, bool) {
	procs, _ := procfs.AllProcs() // Without /proc no check runs, and Run says so.
	for _, p := range procs {
		proxy, ok := asProxy(p)
		if !ok || !proxy.shares("ns/net") {
			continue
		}
		if status, err := p.NewStatus(); err == nil && status.UIDs[0] == uint64(os.Getuid()) {
			return proxy, true
		}
	}
	return proxyProcess{}, false
}

func (p proxyProcess) procPath(name string) string { return fmt.Sprintf("/proc/%d/%s", p.PID, name) }

// shares reports whether an entry of the proxy's /proc folder is the same as ours.
func (p proxyProcess) shares(name string) bool {
	theirs, theirErr := os.Stat(p.procPath(name))
	ours, ourErr := os.Stat("/proc/self/" + name)
	return theirErr == nil && ourErr == nil && os.SameFile(theirs, ours)
}

func (p proxyProcess) sharesFiles() bool { return p.shares("ns/mnt") && p.shares("root") }

func (p proxyProcess) flag(name string) string { return p.flags.Lookup(name).Value.String() }

func (p proxyProcess) getenv(name string) string {
	environment, _ := p.Environ() // What cannot be read counts as unset.
	for _, pair := range environment {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

// option returns one of Sluice's own options, from its flag or else its variable.
func (p proxyProcess) option(flag, variable string) string {
	if p.flags.Changed(flag) {
		return p.flag(flag)
	}
	return p.getenv(variable)
}

// absolute resolves a path as the proxy did.
func (p proxyProcess) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	cwd, _ := p.Cwd() // Without it the path is taken from the root, and the error names it.
	return filepath.Join("/", cwd, path)
}

// readFile reads a file as the proxy sees it. An absolute link on the way, such
// as /var/run, must lead to the container's root and not to ours.
func (p proxyProcess) readFile(path string) ([]byte, error) {
	path = p.absolute(path)
	if p.sharesFiles() {
		return os.ReadFile(path)
	}
	root, err := os.Open(p.procPath("root"))
	if err != nil {
		return nil, err
	}
	defer root.Close()
	fd, err := unix.Openat2(int(root.Fd()), path, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if errors.Is(err, unix.ENOSYS) { // Before Linux 5.6.
		return os.ReadFile(root.Name() + path)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root.Name() + path, Err: err}
	}
	file := os.NewFile(uintptr(fd), root.Name()+path)
	defer file.Close()
	return io.ReadAll(file)
}
