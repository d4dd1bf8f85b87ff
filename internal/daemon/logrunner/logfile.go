package logrunner

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// stampLayout goes between the name and the extension of an earlier log file.
const stampLayout = "20060102-150405"

// logFile appends to a file, and sets it aside when it has grown too large.
type logFile struct {
	path    string
	maxSize int64         // 0: no limit
	maxAge  time.Duration // 0: earlier files stay

	mu      sync.Mutex
	file    *os.File
	failing bool
}

func openLog(path string, maxSize int64, maxAge time.Duration) (*logFile, error) {
	l := &logFile{path: path, maxSize: maxSize, maxAge: maxAge}
	return l, l.open()
}

func (l *logFile) open() error {
	file, err := os.OpenFile(l.path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	if err != nil {
		return err
	}
	if l.file != nil {
		_ = l.file.Close()
	}
	l.file = file
	return nil
}

// Write reports a failure once and never returns it: that would close the
// command's pipe, and a full disk must not kill the proxy.
func (l *logFile) Write(text []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, err := l.file.Write(text)
	if err == nil && l.maxSize > 0 {
		err = l.rotate(time.Now())
	}
	if err != nil && !l.failing {
		fmt.Fprintf(os.Stderr, "%s: %v\n", Name, err)
	}
	l.failing = err != nil
	return len(text), nil
}

func (l *logFile) rotate(now time.Time) error {
	if info, err := l.file.Stat(); err != nil || info.Size() < l.maxSize {
		return err
	}
	extension := filepath.Ext(l.path)
	stem := strings.TrimSuffix(l.path, extension) + "-"
	earlier := stem + now.Format(stampLayout) + extension
	if _, err := os.Lstat(earlier); err == nil {
		return nil // This second's name is taken; the next one's will do.
	}
	if err := os.Rename(l.path, earlier); err != nil {
		return err
	}
	return errors.Join(l.open(), l.removeOld(filepath.Base(stem), extension, now))
}

func (l *logFile) removeOld(prefix, extension string, now time.Time) error {
	if l.maxAge <= 0 {
		return nil
	}
	folder := filepath.Dir(l.path)
	entries, err := os.ReadDir(folder)
	for _, entry := range entries {
		stamp, hasPrefix := strings.CutPrefix(entry.Name(), prefix)
		stamp, hasExtension := strings.CutSuffix(stamp, extension)
		rotated, parseErr := time.ParseInLocation(stampLayout, stamp, now.Location())
		if hasPrefix && hasExtension && parseErr == nil && now.Sub(rotated) > l.maxAge {
			err = errors.Join(err, os.Remove(filepath.Join(folder, entry.Name())))
		}
	}
	return err
}

func (l *logFile) sync() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.file.Sync() // Write reports a failing disk.
}

func (l *logFile) close() {
	l.sync()
	_ = l.file.Close()
}
