package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/iptrestore"
)

// A lock counts as stuck if every look finds it held for longer than one write
// of a large table takes.
const (
	lockWatch    = 3 * time.Second
	lockInterval = 50 * time.Millisecond
)

func checkLock(ctx context.Context, e *exam) (Outcome, error) {
	var holder iptrestore.Holder
	for looks, start := 0, time.Now(); time.Since(start) < lockWatch; looks++ {
		current, held, err := lookAtLock(e.lockPath)
		switch {
		case err != nil:
			return Outcome{}, err
		case !held && looks == 0:
			return pass("Nobody holds %s.", e.lockPath), nil
		case !held:
			return pass("%s was held briefly, by %s.", e.lockPath, holder), nil
		}
		holder = current
		select {
		case <-ctx.Done():
			return Outcome{}, fmt.Errorf("watch %s: %w", e.lockPath, ctx.Err())
		case <-time.After(lockInterval):
		}
	}
	outcome := Outcome{
		Result:      Fail,
		Finding:     fmt.Sprintf("%s stayed locked for %v, by %s.", e.lockPath, lockWatch, holder),
		Consequence: "No rule can change on the legacy backend until it is free, so Services keep their old endpoints.",
		Fix: "End or repair the holder; on the node, `lslocks` names it. Do not delete the file: " +
			"programs would then lock different files and overwrite each other's rules.",
	}
	if backend, err := e.backend(); err == nil && backend == iptrestore.NFT {
		outcome.Result = Warn
		outcome.Consequence = "The nft backend takes no lock, so the proxy goes on, " +
			"but every iptables-legacy command on the node waits."
	}
	return outcome, nil
}

// lookAtLock neither waits for the lock nor creates its file.
func lookAtLock(path string) (holder iptrestore.Holder, held bool, err error) {
	holder, held = iptrestore.LockHolder(path)
	if held {
		return holder, true, nil
	}
	// A holder in another PID namespace shows only when the lock is tried.
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return holder, false, nil
	}
	if err != nil {
		return holder, false, err
	}
	defer file.Close()
	err = unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return holder, true, nil
	}
	// Closing would not do: a child that another check forks just now shares the lock.
	return holder, false, errors.Join(err, unix.Flock(int(file.Fd()), unix.LOCK_UN))
}
