package iptrestore

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// grab takes the xtables lock as another program would, or returns nil.
func grab(t *testing.T) *os.File {
	file, err := os.OpenFile(LockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = file.Close() })
	if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return nil
	}
	return file
}

func TestLockNamesTheHolderAndThenKeepsOthersOut(t *testing.T) {
	b := newFixture(t, Legacy)
	rival := grab(t)
	busy, _ := errors.AsType[*Error](b.w.Lock(t.Context(), time.Millisecond))
	if busy == nil || busy.Cause != CauseLock {
		t.Fatalf("got %v", busy)
	}
	h := busy.Holder
	if h.PID != os.Getpid() || h.ParentPID != os.Getppid() || !strings.Contains(h.Command, "iptrestore.test") {
		t.Errorf("holder: %v", h)
	}
	unlock(rival)
	b.must(b.w.Lock(t.Context(), time.Minute))
	b.set(top, dnat(2))
	b.must(b.w.Apply(t.Context()))
	if grab(t) != nil {
		t.Fatal("the lock was free before Unlock")
	}
	cost := b.w.Unlock()
	b.iptables("-t nat -C T-TOP " + dnat(2))
	if cost.Restores != 1 || cost.LockHold == 0 || grab(t) == nil {
		t.Errorf("cost %+v, or the lock is still held", cost)
	}
}

func TestACancelledWaiterLetsGo(t *testing.T) {
	b := newFixture(t, Legacy)
	b.must(b.w.Load(t.Context()))
	rival := grab(t)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := b.w.Apply(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}
	unlock(rival)
	lock := b.w.config.Lock
	gone := waitFor(func() bool { lock.mu.Lock(); defer lock.mu.Unlock(); return lock.waiter == nil })
	rival = grab(t)
	if !gone || rival == nil {
		t.Fatal("the waiter kept the lock")
	}
	unlock(rival)
	b.apply()
}

func TestTheRestoreRunsUnderTheRealLock(t *testing.T) {
	b := newFixture(t, Legacy)
	b.fault("if flock -n " + LockPath() + " true || ! ls -l /proc/$$/fd | grep -q " + LockPath() + "; then exit 1; fi")
	b.apply()
}

// Before 1.8.6, iptables cannot be told that the lock is held for it.
func TestOldIptablesTakesTheLockItself(t *testing.T) {
	b := newFixture(t, Legacy)
	b.w.kernel.version = [3]int{1, 8, 5}
	b.fault("flock -n " + LockPath() + " true || exit 1")
	b.apply()

	grab(t)
	err := b.w.Lock(t.Context(), time.Millisecond)
	if CauseOf(err) != CauseLock || !strings.Contains(err.Error(), "iptrestore.test") {
		t.Errorf("got %v", err)
	}
}
