package iptrestore

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"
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
	b := newFixture(t, Legacy)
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
	b := newFixture(t, Legacy)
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
	b := newFixture(t, Legacy)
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

func TestARunOfHoldsOwesABoundedRest(t *testing.T) {
	lock := NewLock(LockPath())
	for range 15 {
		file, err := lock.acquire(t.Context(), nil)
		if err != nil {
			t.Fatal(err)
		}
		if owed := time.Until(lock.release(file, time.Now().Add(-time.Second))); owed > maxOwedRest {
			t.Fatalf("a rest of %v", owed)
		}
	}
}

func TestCollectAndTryGiveWayAfterAWaitButNotTwice(t *testing.T) {
	b := newFixture(t, Legacy)
	b.set(nat("T-XA"))
	b.apply()
	b.w.Delete(nat("T-XA"))
	b.w.config.Pending = func() bool { return true }
	holdOnce := func() {
		rival := grab(t)
		b.w.config.OnBusy = func(Holder, time.Duration, time.Duration) { unlock(rival) }
	}
	for turn, wantGarbage := range []bool{true, false} {
		holdOnce()
		_, err := b.w.Collect(t.Context())
		if b.must(err); b.w.HasGarbage() != wantGarbage {
			t.Fatalf("turn %d: garbage left is %t", turn, !wantGarbage)
		}
	}
	holdOnce()
	if err := b.w.Try(t.Context(), map[Chain][]string{top: {dnat(1)}}); !errors.Is(err, ErrGaveWay) {
		t.Errorf("Try: %v", err)
	}
}

// Before 1.8.6, iptables cannot be told that the lock is held for it.
func TestOldIptablesNamesTheHolderAndRests(t *testing.T) {
	b := newFixture(t, Legacy)
	b.set(nat("T-XA"))
	b.apply()
	b.w.kernel.version = [3]int{1, 8, 5}
	b.w.Delete(nat("T-XA"))
	before := b.w.NotBefore()
	_, err := b.w.Collect(t.Context())
	if b.must(err); !b.w.NotBefore().After(before) {
		t.Error("no rest after a deletion")
	}

	grab(t)
	b.set(top, dnat(1))
	var log strings.Builder
	ctx := klog.NewContext(t.Context(), textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&log))))
	if _, err := b.w.Apply(ctx, nil); CauseOf(err) != CauseLock || !strings.Contains(log.String(), "iptrestore.test") {
		t.Errorf("got %v, and the log %q", err, &log)
	}
}
