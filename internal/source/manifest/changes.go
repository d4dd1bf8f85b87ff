package manifest

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// equal is false after any write to a file, and when another has taken its
// name. It tells no files from no snapshot.
func (s snapshot) equal(other snapshot) bool {
	return (s == nil) == (other == nil) && maps.EqualFunc(s, other, func(a, b fs.FileInfo) bool {
		return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime()) &&
			a.Sys().(*syscall.Stat_t).Ctim == b.Sys().(*syscall.Stat_t).Ctim
	})
}

// lostContent reports whether a file of earlier has gone or been emptied, which
// is how many ways of saving a file begin.
func (s snapshot) lostContent(earlier snapshot) bool {
	for name, v := range earlier {
		if now := s[name]; v.Size() > 0 && (now == nil || now.Size() == 0) {
			return true
		}
	}
	return false
}

// beingWritten reports whether a process has one of the files open for
// writing, as during "kubectl get ... > file". One that has written nothing
// for the length of timeout no longer counts.
func (s snapshot) beingWritten(timeout time.Duration) bool {
	for name, v := range s {
		if time.Since(v.ModTime()).Abs() < timeout && hasWriter(name) {
			return true
		}
	}
	return false
}

// hasWriter asks for a read lease, which the kernel refuses on a file that is
// open for writing. It reports false where leases are not to be had.
func hasWriter(name string) bool {
	file, err := os.Open(name)
	if err != nil {
		return false
	}
	defer file.Close()
	// NFS refuses every lease that it has no delegation for.
	var system unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &system) != nil || system.Type == unix.NFS_SUPER_MAGIC {
		return false
	}
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		// Closing alone would leave the lease with a child that is being forked.
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return errors.Is(err, unix.EAGAIN)
}
