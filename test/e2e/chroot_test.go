package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/debian"
	"github.com/sluice/sluice/test/lab"
)

// A chroot runs Debian's programs on a node, in a throw-away copy of their packages'
// files. They reach neither the machine's bus nor modprobe, and can write no cgroup
// and no sysctl but the node's own.
type chroot struct {
	w    *world
	node *lab.Node
	root string
}

func (w *world) newChroot(node *lab.Node, findBundle func() (debian.Bundle, error)) chroot {
	w.Helper()
	bundle, err := findBundle()
	w.must(err)
	root := w.throwAwayCopy(bundle.Root())
	c := chroot{w, node, root}
	c.write("etc/passwd", "root:x:0:0::/:/bin/sh\n")
	c.write("etc/group", "root:x:0:\n")
	c.write("run/xtables.lock", "")
	w.must(os.WriteFile(node.LockPath(), nil, 0o600))
	w.mount(node.LockPath(), filepath.Join(root, "run/xtables.lock"), "", unix.MS_BIND, "")
	c.share("/dev", 0)
	c.share("/sys", unix.MOUNT_ATTR_RDONLY)
	c.share("/proc", 0)
	c.share("/proc/sys", unix.MOUNT_ATTR_RDONLY)
	c.share("/proc/sys/net", 0)
	for family, plain := range map[lab.Family]string{lab.IPv4: "iptables", lab.IPv6: "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			w.must(os.Symlink(w.backend.Tool(family, suffix), filepath.Join(root, "usr/sbin", plain+suffix)))
		}
	}
	return c
}

func (w *world) throwAwayCopy(tree string) string {
	w.Helper()
	scratch := w.TempDir()
	root, upper, work := filepath.Join(scratch, "root"), filepath.Join(scratch, "upper"), filepath.Join(scratch, "work")
	if inGuest { // It has no overlay and little memory. Links will do for all but etc, which programs edit.
		const script = `cp -al "$0" "$1" && rm -r "$1/etc" && cp -a "$0/etc" "$1"`
		if out, err := exec.Command("sh", "-c", script, tree, root).CombinedOutput(); err != nil {
			w.Fatalf("copy %s: %v: %s", tree, err, out)
		}
		return root
	}
	w.mount("tmpfs", scratch, "tmpfs", 0, "")
	for _, dir := range []string{root, upper, work} {
		w.must(os.Mkdir(dir, 0o755))
	}
	w.mount("overlay", root, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", tree, upper, work))
	return root
}

// share shows one of the machine's folders, with all that is mounted below it.
func (c chroot) share(dir string, attributes uint64) {
	c.w.Helper()
	inside := filepath.Join(c.root, dir)
	c.w.must(os.MkdirAll(inside, 0o755))
	c.w.mount(dir, inside, "", unix.MS_BIND|unix.MS_REC, "")
	c.w.must(unix.MountSetattr(unix.AT_FDCWD, inside, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attributes}))
}

// mount lasts until the scenario ends, in the test's own mount namespace.
func (w *world) mount(source, target, kind string, flags uintptr, data string) {
	w.Helper()
	if err := unix.Mount(source, target, kind, flags, data); err != nil {
		w.Fatalf("mount %s on %s: %v", source, target, err)
	}
	w.Cleanup(func() { w.must(unix.Unmount(target, unix.MNT_DETACH)) })
}

func (c chroot) write(name, text string) {
	c.w.Helper()
	path := filepath.Join(c.root, name)
	c.w.must(os.MkdirAll(filepath.Dir(path), 0o755))
	c.w.must(os.WriteFile(path, []byte(text), 0o644))
}

func (c chroot) command(args ...string) *exec.Cmd {
	cmd := exec.Command("chroot", append([]string{c.root}, args...)...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin", "DBUS_SYSTEM_BUS_ADDRESS=unix:path=/run/bus"}
	return cmd
}

// launch starts a daemon. A failed scenario shows its log.
func (c chroot) launch(args ...string) *lab.Process {
	c.w.Helper()
	process, err := c.node.Start(c.command(args...), c.node.Dir)
	c.w.must(err)
	c.w.Cleanup(func() {
		process.Kill()
		if c.w.Failed() {
			c.w.Logf("%s on %s logged:\n%s", args[0], c.node.Name, process.LogTail(25))
		}
	})
	return process
}
