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

func TestTheBatchIsBuiltOnceTheLockIsFree(t *testing.T) {
	b := newBench(t, Legacy)
	rival, newest := grab(t), dnat(1)
	var holder Holder
	b.w.config.OnBusy = func(h Holder, _, _ time.Duration) {
		holder, newest = h, dnat(2)
		unlock(rival)
	}
	result, err := b.w.Apply(t.Context(), func() { b.set(top, newest) })
	b.must(err)
	b.iptables("-t nat -C T-TOP " + dnat(2))
	if holder.PID != os.Getpid() || holder.ParentPID != os.Getppid() || !strings.Contains(holder.Command, "iptrestore.test") {
		t.Errorf("holder: %v", holder)
	}
	if result.LockWait == 0 || result.LockHold == 0 || grab(t) == nil {
		t.Errorf("result %+v, or the lock is still held", result)
	}
}

func TestACancelledWaiterLetsGo(t *testing.T) {
	b := newBench(t, Legacy)
	rival := grab(t)
	ctx, cancel := context.WithCancel(t.Context())
	b.w.config.OnBusy = func(Holder, time.Duration, time.Duration) { cancel() }
	if _, err := b.w.Apply(ctx, nil); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	unlock(rival)
	lock := b.w.config.Lock
	gone := waitFor(func() bool { lock.mu.Lock(); defer lock.mu.Unlock(); return lock.waiter == nil })
	if rival = grab(t); !gone || rival == nil {
		t.Fatal("the waiter kept the lock")
	}
	unlock(rival)
	b.apply()
}

func TestTheRestoreRunsUnderTheRealLock(t *testing.T) {
	b := newBench(t, Legacy)
	b.fault("if flock -n " + LockPath() + " true || ! ls -l /proc/$$/fd | grep -q " + LockPath() + "; then exit 1; fi")
	b.apply()
}

func TestRestsOfTwoWritersAddUp(t *testing.T) {
	lock := NewLock(LockPath())
	acquired := time.Now().Add(-time.Second)
	var until time.Time
	for range 2 {
		file, err := lock.acquire(t.Context(), nil)
		if err != nil {
			t.Fatal(err)
		}
		until = lock.release(file, acquired)
	}
	if period := until.Sub(acquired); period <= 4*time.Second {
		t.Errorf("2 s of holds in %v is not less than half", period)
	}
}
