// Package running finds the Sluice or kube-proxy that runs on this node, and
// reads its settings and credentials as it does, even from inside its container.
package running

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/ask/admin"
	"github.com/sluice/sluice/internal/config"
	"github.com/sluice/sluice/internal/host/sockets"
)

// Proxy is a running Sluice or kube-proxy, possibly in a container.
type Proxy struct {
	procfs.Proc
	// Socket leads from here to its admin socket. It is empty if it has none.
	Socket string

	name    string
	options *config.Options
	flags   *pflag.FlagSet
}

// As recognises a proxy by its admin socket, whatever its binary is called, or
// else by its name. Other commands of the same binary and one-off runs such as
// --cleanup do not pass for one.
func As(process procfs.Proc) (Proxy, bool) {
	args, err := process.CmdLine()
	if err != nil || len(args) == 0 {
		return Proxy{}, false
	}
	p := Proxy{Proc: process, name: filepath.Base(args[0]), options: config.NewOptions(),
		flags: pflag.NewFlagSet("proxy", pflag.ContinueOnError)}
	p.flags.SetOutput(io.Discard)
	p.flags.ParseErrorsAllowlist.UnknownFlags = true // It may be a later release.
	p.options.AddFlags(p.flags)
	if p.flags.Parse(args[1:]) != nil || strings.Join(p.flags.Args(), "") != "" || p.options.Cleanup ||
		p.options.InitOnly {
		return Proxy{}, false
	}
	if socket := p.Path(cmp.Or(p.Option("admin-socket"), admin.DefaultSocket)); listener(socket) == p.PID {
		p.Socket = socket
	}
	return p, p.Socket != "" || p.name == "sluice" || p.name == "kube-proxy"
}

// listener returns the process that listens on a Unix socket, or 0.
func listener(socket string) (pid int) {
	conn, err := net.DialTimeout("unix", socket, time.Second)
	if err != nil {
		return 0
	}
	defer conn.Close()
	if peer, err := sockets.Peer(conn.(*net.UnixConn)); err == nil {
		return int(peer.Pid)
	}
	return 0
}

// All returns the proxies of this network namespace, those with an admin socket
// first. Their kubeconfigs will be trusted, so another user's process does not count.
func All() (proxies []Proxy) {
	processes, _ := procfs.AllProcs() // Without /proc none is visible.
	for _, process := range processes {
		if !(Proxy{Proc: process}).shares("ns/net") {
			continue
		}
		if status, err := process.NewStatus(); err != nil || status.UIDs[0] != uint64(os.Getuid()) {
			continue
		}
		if p, ok := As(process); ok && p.Socket != "" {
			proxies = append([]Proxy{p}, proxies...)
		} else if ok {
			proxies = append(proxies, p)
		}
	}
	return proxies
}

// IsSluice tells Sluice from kube-proxy, under whose name it may run.
func (p Proxy) IsSluice() bool {
	program, _ := p.Executable() // Then the other signs must do.
	return p.Socket != "" || p.name == "sluice" || filepath.Base(program) == "sluice"
}

// Describe names a process for people. Sluice goes by its own name, also when it runs under kube-proxy's.
func Describe(p procfs.Proc) string {
	name, err := p.Comm()
	if err != nil {
		return fmt.Sprintf("pid %d", p.PID)
	}
	if proxy, ok := As(p); ok && proxy.IsSluice() {
		name = "sluice"
	}
	return fmt.Sprintf("%s (pid %d)", name, p.PID)
}

func (p Proxy) procPath(name string) string { return fmt.Sprintf("/proc/%d/%s", p.PID, name) }

// shares reports whether an entry of the proxy's /proc folder is the same as ours.
func (p Proxy) shares(name string) bool {
	theirs, theirErr := os.Stat(p.procPath(name))
	ours, ourErr := os.Stat("/proc/self/" + name)
	return theirErr == nil && ourErr == nil && os.SameFile(theirs, ours)
}

func (p Proxy) sharesFiles() bool { return p.shares("ns/mnt") && p.shares("root") }

// Flag returns the value of one of the daemon's flags.
func (p Proxy) Flag(name string) string { return p.flags.Lookup(name).Value.String() }

// Getenv reads the proxy's environment.
func (p Proxy) Getenv(name string) string {
	environment, _ := p.Environ() // What cannot be read counts as unset.
	for _, pair := range environment {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

// Option returns one of Sluice's own options, from its flag or else its variable.
func (p Proxy) Option(flag string) string {
	if p.flags.Changed(flag) {
		return p.Flag(flag)
	}
	return p.Getenv("SLUICE_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_")))
}

// Path returns the way from here to a path as the proxy sees it.
func (p Proxy) Path(path string) string {
	if p.sharesFiles() {
		return p.absolute(path)
	}
	return p.procPath("root") + p.absolute(path)
}

// absolute resolves a path as the proxy did.
func (p Proxy) absolute(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	cwd, _ := p.Cwd() // Without it the path is taken from the root, and the error names it.
	return filepath.Join("/", cwd, path)
}

// readFile reads a file as the proxy sees it.
func (p Proxy) readFile(path string) ([]byte, error) {
	file, err := p.open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

// open opens a file as the proxy sees it. An absolute link on the way, such
// as /var/run, must lead to the container's root and not to ours.
func (p Proxy) open(path string) (*os.File, error) {
	path = p.absolute(path)
	if p.sharesFiles() {
		return os.Open(path)
	}
	root, err := os.Open(p.procPath("root"))
	if err != nil {
		return nil, err
	}
	defer root.Close()
	fd, err := unix.Openat2(int(root.Fd()), path,
		&unix.OpenHow{Flags: unix.O_RDONLY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if errors.Is(err, unix.ENOSYS) { // Before Linux 5.6.
		return os.Open(root.Name() + path)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root.Name() + path, Err: err}
	}
	return os.NewFile(uintptr(fd), root.Name()+path), nil
}
