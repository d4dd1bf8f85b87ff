// Package nstest moves a program into throw-away namespaces, so that it can
// change firewall rules, routes and sockets without touching the machine's own.
package nstest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// insideEnv carries the first run's pid to the second. It counts only in that
// process's own child, so a leaked variable cannot disable the isolation.
const insideEnv = "SLUICE_TEST_PARENT"

// Main is a TestMain that runs the package's tests inside Enter's namespaces.
func Main(m *testing.M) {
	Enter()
	os.Exit(m.Run())
}

// Enter runs the program again in new network and mount namespaces (and a user
// namespace, unless it is root) and exits with that run's status. It returns
// only in the second run, where loopback is up, /run is empty and
// XTABLES_LOCKFILE names a private lock.
func Enter() {
	if os.Getenv(insideEnv) != fmt.Sprint(os.Getppid()) {
		os.Exit(rerun())
	}
	if err := prepare(); err != nil {
		fmt.Fprintln(os.Stderr, "prepare the test namespaces:", err)
		os.Exit(1)
	}
}

func rerun() int {
	runtime.LockOSThread() // Pdeathsig follows the thread that forked.
	self, err := os.Executable()
	if err != nil {
		fmt.Fprintln(os.Stderr, "find this program:", err)
		return 1
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), fmt.Sprint(insideEnv, "=", os.Getpid()))
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		fmt.Fprintln(os.Stderr, "create namespaces (this needs root, or user namespaces allowed):", err)
		return 1
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // It may have just exited.
		}
	}()
	if err := cmd.Wait(); err != nil {
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() > 0 {
			return exit.ExitCode()
		}
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

func prepare() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"); err != nil {
		return fmt.Errorf("mount /run: %w", err)
	}
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return errors.Join(
		netlink.LinkSetUp(lo),
		os.Setenv("XTABLES_LOCKFILE", "/run/xtables.lock"),
		os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"),
	)
}
