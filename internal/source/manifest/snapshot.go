package manifest

import (
	"errors"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// snapshot is the version of each manifest file, found without reading it.
type snapshot map[string]version

// version changes with every write to a file, and when another takes its name.
type version struct {
	inode    uint64
	size     int64
	modified time.Time
	changed  syscall.Timespec
}

func takeSnapshot(path string) (snapshot, error) {
	if path == Stdin {
		return nil, errors.New("standard input cannot be followed for changes; name a file or a folder")
	}
	names, err := expand(path)
	if err != nil {
		return nil, err
	}
	s := snapshot{}
	for _, name := range names {
		info, err := os.Stat(name)
		if err != nil {
			return nil, fileError(name, err)
		}
		stat, ok := info.Sys().(*syscall.Stat_t)
		if !ok || !info.Mode().IsRegular() {
			return nil, fileError(name, errors.New("not a regular file, so it cannot be followed for changes"))
		}
		s[name] = version{stat.Ino, info.Size(), info.ModTime(), stat.Ctim}
	}
	return s, nil
}

func (s snapshot) names() []string { return slices.Sorted(maps.Keys(s)) }

// equal tells no files from no snapshot.
func (s snapshot) equal(other snapshot) bool {
	return (s == nil) == (other == nil) && maps.Equal(s, other)
}

// lostContent reports whether a file of earlier has gone or been emptied, which
// is how many ways of saving a file begin.
func (s snapshot) lostContent(earlier snapshot) bool {
	for name, v := range earlier {
		if v.size > 0 && s[name].size == 0 {
			return true
		}
	}
	return false
}

// beingWritten reports whether a process has one of the files open for
// writing, as during "kubectl get ... > file". One that has written nothing
// for the length of patience no longer counts.
func (s snapshot) beingWritten(patience time.Duration) bool {
	for name, v := range s {
		if time.Since(v.modified).Abs() < patience && hasWriter(name) {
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
	var fs unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &fs) != nil || fs.Type == unix.NFS_SUPER_MAGIC {
		return false
	}
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		// Closing alone would leave the lease with a child that is being forked.
		_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return errors.Is(err, unix.EAGAIN)
}
