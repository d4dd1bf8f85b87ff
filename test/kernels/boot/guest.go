package main

import (
	"context"
	_ "embed" // For init.sh.
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"github.com/sluice/sluice/test/debian"
)

//go:embed init.sh
var initScript []byte

// A guest is one run of a command in a virtual machine.
type guest struct {
	suite debian.Suite
	// dir is a scratch folder.
	dir string
	// command starts with a program's path outside the guest.
	command, env []string
	// files maps paths in the guest to files and folders outside.
	files map[string]string
	// programs are paths in the guest, which get a link on its PATH.
	programs []string
	// network lets the guest connect to addresses of this program's namespace.
	network bool
}

func (g *guest) path(name string) string { return filepath.Join(g.dir, name) }

// run boots the guest and returns the command's exit status.
func (g *guest) run(ctx context.Context) (int, error) {
	kernel, err := g.suite.Kernel()
	if err != nil {
		return 0, err
	}
	tools, err := g.suite.Tools()
	if err != nil {
		return 0, err
	}
	if err := g.stage(g.path("root")); err != nil {
		return 0, err
	}
	if err := pack(g.path("initramfs"), tools.Root(), kernel.Root(), g.path("root")); err != nil {
		return 0, err
	}

	runtime.LockOSThread() // Pdeathsig follows the thread that forked.
	defer runtime.UnlockOSThread()
	qemuErr := g.qemu(ctx, filepath.Join(string(kernel), "vmlinuz")).Run()
	text, _ := os.ReadFile(g.path("status")) // Atoi refuses a missing one.
	status, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || status != 0 {
		console, _ := os.ReadFile(g.path("console")) // It may never have booted.
		fmt.Fprintf(os.Stderr, "The console of Linux %s:\n%s", g.suite.Linux, console)
	}
	if err != nil {
		return 0, errors.Join(errors.New("the guest ended before its command"), ctx.Err(), qemuErr)
	}
	return status, nil
}

// qemu emulates the processor, as few build machines offer KVM.
func (g *guest) qemu(ctx context.Context, vmlinuz string) *exec.Cmd {
	nic := "none"
	if g.network {
		nic = "user,model=virtio-net-pci,ipv6=off"
	}
	cmd := exec.CommandContext(ctx, "qemu-system-x86_64",
		"-accel", "tcg", "-m", "2G", "-nodefaults", "-display", "none", "-no-reboot", "-nic", nic,
		"-serial", "file:"+g.path("console"), "-serial", "stdio", "-serial", "file:"+g.path("status"),
		"-kernel", vmlinuz, "-initrd", g.path("initramfs"),
		// no_timer_check: on a busy machine the kernel would take late ticks for a broken timer.
		// norandmaps: qemu would translate a program's code again for each address at which it is loaded.
		"-append", "console=ttyS0 quiet panic=-1 oops=panic no_timer_check norandmaps "+
			"mitigations=off cryptomgr.notests init_on_alloc=0")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// stage lays out what this run adds to the suite's files.
func (g *guest) stage(root string) error {
	program := "/guest/" + filepath.Base(g.command[0])
	g.files[program] = g.command[0]
	if err := os.MkdirAll(filepath.Join(root, "guest", "bin"), 0o755); err != nil {
		return err
	}
	for inside, outside := range g.files {
		target := filepath.Join(root, inside)
		if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
			return err
		}
		if out, err := exec.Command("cp", "-RH", outside, target).CombinedOutput(); err != nil {
			return fmt.Errorf("copy %s: %w: %s", outside, err, out)
		}
	}
	for _, path := range g.programs {
		if err := os.Symlink(path, filepath.Join(root, "guest", "bin", filepath.Base(path))); err != nil {
			return err
		}
	}
	script := fmt.Sprintf("cd /guest && exec env %s %s %s\n", shellWords(g.env), program, shellWords(g.command[1:]))
	return errors.Join(
		os.WriteFile(filepath.Join(root, "init"), initScript, 0o755),
		os.WriteFile(filepath.Join(root, "guest", "run"), []byte(script), 0o644),
	)
}

func shellWords(words []string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}

// pack writes an initramfs with one archive for each tree. The kernel unpacks
// them over each other.
func pack(path string, trees ...string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	for _, tree := range trees {
		cmd := exec.Command("sh", "-c", "find . | cpio --quiet --create --format=newc --owner=0:0")
		cmd.Dir, cmd.Stdout, cmd.Stderr = tree, file, os.Stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("pack %s: %w", tree, err)
		}
	}
	return file.Close()
}
