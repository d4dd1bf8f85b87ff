package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// With its iptables backend, firewalld flushes every table when it starts or
// reloads. With its nftables backend it has a table of its own.
func TestBesideFirewalld(t *testing.T) {
	t.Parallel()
	for _, itsBackend := range []string{"iptables", "nftables"} {
		t.Run("with-"+itsBackend, func(t *testing.T) {
			sluiceScenario(t, func(w *world) {
				web := w.service("web", ready(w.a1, w.b1), asNodePort)
				server, err := w.a.Serve(otherPort)
				w.must(err)
				defer server.Close()
				bothWork := func() {
					w.Helper()
					w.await(w.client, clusterIP(web), servedBy(w.a1, w.b1))
					w.await(w.outside, nodePort(w.a, web), masqueradedTo(w.a1, w.b1))
					result := w.outside.Ask(lab.Request{To: w.a.IPs.Port(lab.IPv4, otherPort)})
					if result.Outcome == lab.Served {
						w.Fatalf("a port of the node was %s, want the firewall to close it", result)
					}
				}
				firewall := w.newFirewalld(itsBackend)
				daemon := firewall.start()
				w.start()
				bothWork()

				_, err = firewall.call(firewalldName + ".reload")
				w.must(err)
				bothWork()

				w.must(daemon.Stop())
				firewall.start()
				bothWork()
			})
		})
	}
}

// firewalld is Debian's, with a bus of its own, on node a. It runs in a throw-away
// copy of its packages' files, so it can reach neither the machine's bus nor modprobe.
type firewalld struct {
	w    *world
	root string
}

const firewalldName = "org.fedoraproject.FirewallD1"

const busConfig = `<busconfig>
  <listen>unix:path=/run/bus</listen>
  <policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>`

func (w *world) newFirewalld(itsBackend string) firewalld {
	w.Helper()
	bundle, err := debian.Neighbours()
	w.must(err)
	scratch := w.TempDir()
	w.mount("tmpfs", scratch, "tmpfs", 0, "")
	root, upper, work := filepath.Join(scratch, "root"), filepath.Join(scratch, "upper"), filepath.Join(scratch, "work")
	for _, dir := range []string{root, upper, work} {
		w.must(os.Mkdir(dir, 0o755))
	}
	w.mount("overlay", root, "overlay", 0,
		fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", bundle.Root(), upper, work))
	for _, dir := range []string{"proc", "dev", "run"} {
		w.must(os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	for name, text := range map[string]string{
		"etc/passwd":                   "root:x:0:0::/:/bin/sh\n",
		"etc/bus.conf":                 busConfig,
		"etc/firewalld/firewalld.conf": "DefaultZone=public\nFirewallBackend=" + itsBackend + "\n",
		"run/xtables.lock":             "",
	} {
		w.must(os.WriteFile(filepath.Join(root, name), []byte(text), 0o644))
	}
	w.must(os.WriteFile(w.a.LockPath(), nil, 0o600))
	for inside, outside := range map[string]string{"proc": "/proc", "dev": "/dev", "run/xtables.lock": w.a.LockPath()} {
		w.mount(outside, filepath.Join(root, inside), "", unix.MS_BIND|unix.MS_REC, "")
	}
	for family, plain := range map[lab.Family]string{lab.IPv4: "iptables", lab.IPv6: "ip6tables"} {
		for _, suffix := range []string{"", "-restore"} {
			w.must(os.Symlink(w.backend.Tool(family, suffix), filepath.Join(root, "usr/sbin", plain+suffix)))
		}
	}

	f := firewalld{w, root}
	f.launch("dbus-daemon", "--config-file=/etc/bus.conf", "--nofork")
	w.eventually(func() error {
		_, err := os.Stat(filepath.Join(root, "run/bus"))
		return err
	})
	return f
}

// mount lasts until the scenario ends, in the test's own mount namespace.
func (w *world) mount(source, target, kind string, flags uintptr, data string) {
	w.Helper()
	if err := unix.Mount(source, target, kind, flags, data); err != nil {
		w.Fatalf("mount %s on %s: %v", source, target, err)
	}
	w.Cleanup(func() { w.must(unix.Unmount(target, unix.MNT_DETACH)) })
}

func (f firewalld) command(args ...string) *exec.Cmd {
	cmd := exec.Command("chroot", append([]string{f.root}, args...)...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin", "DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus"}
	return cmd
}

func (f firewalld) launch(args ...string) *lab.Process {
	f.w.Helper()
	process, err := f.w.a.Start(f.command(args...), f.w.a.Dir)
	f.w.must(err)
	f.w.Cleanup(func() {
		process.Kill()
		if f.w.Failed() {
			f.w.Logf("%s logged:\n%s", args[0], process.LogTail(25))
		}
	})
	return process
}

// start returns once firewalld's rules are in place.
func (f firewalld) start() *lab.Process {
	f.w.Helper()
	process := f.launch("firewalld", "--nofork", "--nopid", "--log-target=console")
	f.w.eventually(func() error {
		state, err := f.call("org.freedesktop.DBus.Properties.Get", "string:"+firewalldName, "string:state")
		if err == nil && !strings.Contains(state, "RUNNING") {
			return fmt.Errorf("firewalld's state is %s", state)
		}
		return err
	})
	return process
}

// call does what firewall-cmd would, which takes seconds to start.
func (f firewalld) call(methodAndArguments ...string) (string, error) {
	return f.w.a.Output(f.command(append([]string{
		"dbus-send", "--system", "--print-reply", fmt.Sprint("--reply-timeout=", patience.Milliseconds()),
		"--dest=" + firewalldName, "/org/fedoraproject/FirewallD1",
	}, methodAndArguments...)...))
}
