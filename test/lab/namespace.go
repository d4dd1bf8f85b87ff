package lab

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Namespace is an unnamed network namespace: it goes when it is closed and its
// last socket and process are gone.
type Namespace struct {
	Name string
	// IPs are the addresses that a Cluster gave it.
	IPs IPs
	// Netlink changes its links, addresses and routes.
	Netlink *netlink.Handle

	handle   netns.NsHandle
	lastPort atomic.Uint32
}

// NewNamespace makes a namespace with loopback up. Duplicate address detection
// is off, so that IPv6 addresses work at once.
func NewNamespace(name string) (*Namespace, error) { return setUpNamespace(name, netns.New) }

// A creator makes a network namespace, and moves its thread into it.
type creator = func() (netns.NsHandle, error)

func setUpNamespace(name string, create creator) (*Namespace, error) {
	ns := &Namespace{Name: name}
	err := onThread(func() (err error) {
		ns.handle, err = create()
		if err != nil {
			return err
		}
		ns.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("create namespace %s: %w", name, err)
	}
	err = errors.Join(ns.linkUp("lo"), ns.Sysctl(
		"net/ipv6/conf/all/accept_dad=0", "net/ipv6/conf/default/accept_dad=0",
		"net/ipv6/conf/all/accept_redirects=0", "net/ipv6/conf/default/accept_redirects=0",
		"net/ipv4/conf/all/send_redirects=0", "net/ipv4/conf/default/send_redirects=0",
		"net/ipv4/conf/all/rp_filter=0", "net/ipv4/conf/default/rp_filter=0",
	))
	if err != nil {
		ns.Close()
		return nil, fmt.Errorf("set up namespace %s: %w", name, err)
	}
	return ns, nil
}

// Close lets go of the namespace.
func (ns *Namespace) Close() {
	ns.Netlink.Close()
	_ = ns.handle.Close() // Nothing is buffered.
}

// onThread runs f on a thread whose network namespace it may change. The thread
// is put back and not discarded, since children's Pdeathsig follows it.
func onThread(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer func() {
		if err := errors.Join(netns.Set(home), home.Close()); err != nil {
			panic(fmt.Sprintf("lab: a thread is stuck in another namespace: %v", err))
		}
	}()
	return f()
}

// Do runs f inside the namespace. Sockets that f opens and processes that it
// starts stay there; goroutines that it starts do not.
func (ns *Namespace) Do(f func() error) error {
	return onThread(func() error {
		if err := netns.Set(ns.handle); err != nil {
			return fmt.Errorf("enter namespace %s: %w", ns.Name, err)
		}
		return f()
	})
}

// Output runs cmd inside the namespace and returns its standard output, also
// when it fails. The error then includes its standard error.
func (ns *Namespace) Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := ns.Do(cmd.Run); err != nil {
		return stdout.String(), fmt.Errorf("%s: %s: %w: %s", ns.Name, cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// Sysctl writes settings of the form "net/ipv4/ip_forward=1".
func (ns *Namespace) Sysctl(settings ...string) error {
	return ns.Do(func() error {
		for _, setting := range settings {
			key, value, _ := strings.Cut(setting, "=")
			if !strings.HasPrefix(key, "net/") {
				return fmt.Errorf("sysctl %s does not belong to a network namespace", key)
			}
			if err := os.WriteFile(filepath.Join("/proc/sys", key), []byte(value), 0); err != nil {
				return err
			}
		}
		return nil
	})
}

// ReadProc returns a file below /proc as the namespace sees it, such as
// "thread-self/net/tcp" or "sys/net/ipv4/ip_forward".
func (ns *Namespace) ReadProc(name string) (string, error) {
	var data []byte
	err := ns.Do(func() (err error) {
		data, err = os.ReadFile(filepath.Join("/proc", name))
		return err
	})
	return strings.TrimSpace(string(data)), err
}
