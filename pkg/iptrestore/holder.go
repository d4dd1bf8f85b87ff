package iptrestore

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Holder is the process that holds the xtables lock. The zero Holder stands
// for one that this PID namespace cannot see.
type Holder struct {
	PID           int
	Command       string
	ParentPID     int
	ParentCommand string
}

func (h Holder) String() string {
	switch {
	case h.PID == 0:
		return "a process outside this PID namespace (hostPID: true would show it)"
	case h.Command == "":
		return fmt.Sprintf("a process that inherited the lock from pid %d, which has ended", h.PID)
	}
	return fmt.Sprintf("pid %d (%s), child of pid %d (%s)", h.PID, h.Command, h.ParentPID, h.ParentCommand)
}

// LockHolder returns who holds the flock on path. It returns false if the lock
// is free, or if its holder is outside this PID namespace.
func LockHolder(path string) (Holder, bool) {
	var stat unix.Stat_t
	locks, err := os.ReadFile("/proc/locks")
	if err != nil || unix.Stat(path, &stat) != nil {
		return Holder{}, false
	}
	device := fmt.Sprintf("%02x:%02x", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	h := Holder{PID: findFlock(string(locks), device, stat.Ino)}
	if h.PID == 0 {
		return h, false
	}
	h.Command, h.ParentPID = describe(h.PID)
	h.ParentCommand, _ = describe(h.ParentPID)
	return h, true
}

// findFlock reads lines such as "1: FLOCK ADVISORY WRITE 42 00:19:7 0 EOF";
// a waiter's line has "->" after the number. Overlayfs and btrfs show another
// device here than in stat, so the inode alone is second best.
func findFlock(locks, device string, inode uint64) (pid int) {
	suffix := ":" + strconv.FormatUint(inode, 10)
	for line := range strings.Lines(locks) {
		f := strings.Fields(line)
		if len(f) < 6 || f[1] != "FLOCK" || !strings.HasSuffix(f[5], suffix) {
			continue
		}
		holder, err := strconv.Atoi(f[4])
		if err != nil || holder <= 0 {
			continue
		}
		if f[5] == device+suffix {
			return holder
		}
		pid = holder
	}
	return pid
}

func describe(pid int) (command string, parent int) {
	const maxCommand = 200
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return "", 0
	}
	stat, err := proc.Stat()
	if err != nil {
		return "", 0
	}
	command = stat.Comm
	if args, err := proc.CmdLine(); err == nil && len(args) > 0 {
		command = strings.Join(strings.Fields(strings.Join(args, " ")), " ")
	}
	return strings.ToValidUTF8(command[:min(len(command), maxCommand)], ""), stat.PPID
}
