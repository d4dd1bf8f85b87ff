package iptrestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// command is one run of an iptables program.
type command struct {
	path    string
	args    []string
	stdin   []byte
	stdout  io.Writer
	timeout time.Duration

	// privateLock points the child's own locking at a file that nobody shares.
	privateLock bool
	// lock is the real lock, if held. The child inherits it, so that it cannot
	// write unlocked in the moment between our death and its own.
	lock *os.File
}

type outcome struct {
	stderr string
	cpu    time.Duration
}

// run returns an *Error, or the context's error if that was cancelled.
func (c command) run(parent context.Context) (outcome, error) {
	ctx, cancel := context.WithTimeout(parent, c.timeout)
	defer cancel()
	var stderr headBuffer
	cmd := exec.CommandContext(ctx, c.path, c.args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(c.stdin), c.stdout, &stderr
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	// The program may be a wrapper script: end its children with it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	if c.privateLock {
		fd, err := unix.MemfdCreate("xtables.lock", unix.MFD_CLOEXEC)
		if err != nil {
			return outcome{}, &Error{Cause: CauseSystem, message: fmt.Sprint("create a private lock file: ", err)}
		}
		private := os.NewFile(uintptr(fd), "xtables.lock")
		defer private.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, private)
		cmd.Env = append(cmd.Env, "XTABLES_LOCKFILE=/proc/self/fd/3")
	}
	if c.lock != nil {
		cmd.ExtraFiles = append(cmd.ExtraFiles, c.lock)
	}

	runtime.LockOSThread() // Pdeathsig follows the thread that forked.
	err := cmd.Run()
	runtime.UnlockOSThread()

	out := outcome{stderr: strings.TrimSpace(string(stderr.head))}
	if state := cmd.ProcessState; state != nil {
		out.cpu = state.UserTime() + state.SystemTime()
	}
	name := filepath.Base(c.path)
	switch exit, exited := errors.AsType[*exec.ExitError](err); {
	case err == nil:
		return out, nil
	case parent.Err() != nil:
		return out, parent.Err()
	case ctx.Err() != nil:
		return out, &Error{
			Cause:   CauseTimeout,
			message: fmt.Sprintf("%s was ended after %v without an answer", name, c.timeout.Round(time.Second)),
		}
	case exited && exit.Exited():
		return out, classify(name, exit.ExitCode(), out.stderr, c.stdin)
	}
	return out, &Error{Cause: CauseSystem, message: fmt.Sprintf("run %s: %v", name, err)}
}

// headBuffer keeps the start of a stream: nft can print an error for each of
// thousands of rules, and the first names the cause.
type headBuffer struct{ head []byte }

func (b *headBuffer) Write(p []byte) (int, error) {
	const limit = 1024
	b.head = append(b.head, p[:min(len(p), limit-len(b.head))]...)
	return len(p), nil
}
