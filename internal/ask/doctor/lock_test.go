package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/iptrestore"
)

// holdLock takes the xtables lock until the test ends.
func holdLock(t *testing.T) *os.File {
	lock, err := os.OpenFile(iptrestore.LockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	must(t, err)
	t.Cleanup(func() { lock.Close() })
	must(t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	return lock
}

func TestLock(t *testing.T) {
	t.Setenv("XTABLES_LOCKFILE", filepath.Join(t.TempDir(), "xtables.lock"))
	on := func(backend iptrestore.Backend) Outcome {
		return examineWith(t, Overrides{Backend: backend}, "xtables-lock")
	}
	expect(t, on(iptrestore.Legacy), Pass, "Nobody holds")
	if _, err := os.Stat(iptrestore.LockPath()); err == nil {
		t.Error("the check created the lock file")
	}

	lock := holdLock(t)
	holder := fmt.Sprintf("by pid %d (", os.Getpid())
	expect(t, on(iptrestore.Legacy), Fail, holder)
	expect(t, on(iptrestore.NFT), Warn, holder)

	must(t, unix.Flock(int(lock.Fd()), unix.LOCK_UN))
	expect(t, on(iptrestore.Legacy), Pass, "Nobody holds")
}
