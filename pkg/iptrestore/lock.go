package iptrestore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// LockPath returns the file that iptables locks.
func LockPath() string {
	if path := os.Getenv("XTABLES_LOCKFILE"); path != "" {
		return path
	}
	return "/run/xtables.lock"
}

// Lock is the xtables lock of the legacy backend. Writers of both families
// should share one, so that neither takes the other for a rival.
//
// A Writer takes the lock itself and does not leave that to iptables. It thus
// sleeps in the kernel until the lock is free, however long that takes, and
// builds its batch only then, from the newest state.
type Lock struct {
	path string
	turn chan struct{} // full while a Writer holds or awaits the lock

	mu     sync.Mutex
	waiter *waiter
}

// waiter is a thread blocked in flock. That call cannot be cancelled, so an
// unwanted waiter stays, to be used again or to let go as soon as it wakes.
type waiter struct {
	wanted bool
	result chan error
	file   *os.File
}

// NewLock returns the lock on a file, usually LockPath().
func NewLock(path string) *Lock { return &Lock{path: path, turn: make(chan struct{}, 1)} }

// acquire waits for the lock: for as long as another Writer has it, and for other
// programs up to patience.
func (l *Lock) acquire(ctx context.Context, patience time.Duration) (*os.File, error) {
	select {
	case l.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	file, err := l.wait(ctx, patience)
	if err != nil {
		<-l.turn
	}
	return file, err
}

func (l *Lock) wait(ctx context.Context, patience time.Duration) (*os.File, error) {
	w, err := l.startWaiter()
	if err != nil {
		return nil, err
	}
	select {
	case err := <-w.result:
		if err != nil {
			_ = w.file.Close()
			return nil, &Error{Cause: CauseSystem, message: fmt.Sprintf("lock %s: %v", l.path, err)}
		}
		return w.file, nil
	case <-time.After(patience):
		holder, _ := LockHolder(l.path) // An unknown holder is described as such.
		l.abandon(w)
		return nil, &Error{Cause: CauseLock, Holder: holder, message: "the xtables lock is held by " + holder.String()}
	case <-ctx.Done():
		l.abandon(w)
		return nil, ctx.Err()
	}
}

func (l *Lock) startWaiter() (*waiter, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiter == nil {
		// Opened each time: the lock belongs to the inode now at this path.
		file, err := os.OpenFile(l.path, os.O_CREATE|os.O_RDONLY, 0o600)
		if err != nil {
			return nil, &Error{Cause: CauseSystem, message: fmt.Sprint("open the xtables lock: ", err)}
		}
		l.waiter = &waiter{result: make(chan error, 1), file: file}
		go l.block(l.waiter)
	}
	l.waiter.wanted = true
	return l.waiter, nil
}

func (l *Lock) block(w *waiter) {
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Flock(int(w.file.Fd()), unix.LOCK_EX)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiter = nil
	if w.wanted {
		w.result <- err
	} else {
		unlock(w.file)
	}
}

func (l *Lock) abandon(w *waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w.wanted = false
	if l.waiter != w { // It woke in the same instant.
		unlock(w.file)
	}
}

func (l *Lock) release(file *os.File) {
	unlock(file)
	<-l.turn
}

// unlock does not rely on closing: a child may still have the descriptor.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN) // Cannot fail on an open file.
	_ = file.Close()
}
