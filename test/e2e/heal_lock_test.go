package e2e

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/test/lab"
)

// A rival is the test's own use of node a's xtables lock.
type rival struct{ file *os.File }

func (w *world) newRival() rival {
	w.Helper()
	file, err := os.OpenFile(w.a.LockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	w.must(err)
	w.Cleanup(func() { _ = file.Close() })
	return rival{file}
}

func (r rival) tryLock() error { return unix.Flock(int(r.file.Fd()), unix.LOCK_EX|unix.LOCK_NB) }
func (r rival) unlock()        { _ = unix.Flock(int(r.file.Fd()), unix.LOCK_UN) } // It cannot fail on an open file.

// inBackground repeats a step until the scenario ends.
func (w *world) inBackground(step func()) {
	ctx, cancel := context.WithCancel(w.Context())
	var group sync.WaitGroup
	group.Go(func() {
		for ctx.Err() == nil {
			step()
		}
	})
	w.Cleanup(func() { cancel(); group.Wait() })
}

func TestAfterALongHoldOneWriteBringsTheNewestState(t *testing.T) {
	backendScenario(t, lab.Legacy, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.start()
		rewrites := w.series("sluice_writes_total kind=rewrite")
		rival := w.newRival()
		w.eventually(rival.tryLock)

		for i := range 30 {
			w.setEndpoints(web, []*lab.Pod{w.a2, w.b1}[i%2].Endpoint)
			w.awaitSeriesAbove("sluice_lock_waiting_seconds", float64(i+1)*2/3)
		}
		w.setEndpoints(web, w.b2.Endpoint)
		w.awaitSeries("kubeproxy_sync_proxy_rules_endpoint_changes_total", 2+2*31)
		w.awaitLog(fmt.Sprintf(`Waiting for the xtables lock.*pid %d \(\S*e2e\.test.*child of pid %d \(`, os.Getpid(),
			os.Getppid()))
		w.awaitSeriesAbove("sluice_backoff_seconds", 1)
		w.awaitReport("this process as the lock's holder, and a pending change", func(s reported) bool {
			return strings.Contains(s.Lock.Holder, fmt.Sprintf("pid %d ", os.Getpid())) && s.Families[0].Pending > 0
		})
		w.awaitNote("web", "waiting for the next write")
		for _, request := range clusterIP(web).requests() {
			if result := w.client.Ask(request); result.Backend != w.a1.Name {
				w.Errorf("%s was %s, want no write without the lock", request, result)
			}
		}

		rival.unlock()
		released := time.Now()
		w.awaitSeriesAbove("sluice_writes_total kind=rewrite", rewrites+1)
		w.Logf("both families were written %v after the release", time.Since(released).Round(time.Millisecond))
		w.expect(w.client, clusterIP(web), servedBy(w.b2))
		w.expectSeries("sluice_writes_total kind=rewrite", rewrites+2)

		w.expectSeries("sluice_restore_failures_total cause=rejected", 0)
		w.expectSeries("sluice_backoff_seconds", 0)
		for _, series := range []string{
			"sluice_restore_failures_total cause=lock", "sluice_lock_wait_seconds", "sluice_lock_hold_seconds",
			"sluice_batch_rules", "sluice_restore_duration_seconds",
		} {
			w.awaitSeriesAbove(series, 0)
		}
	})
}

func TestNFTDoesNotWaitForTheLock(t *testing.T) {
	backendScenario(t, lab.NFT, func(w *world) {
		web := w.service("web", ready(w.a1))
		w.must(w.newRival().tryLock())
		w.start()
		w.setEndpoints(web, w.b1.Endpoint)
		w.settle()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func TestAHolderInAnotherPIDNamespaceIsSaidToBeThere(t *testing.T) {
	backendScenario(t, lab.Legacy, func(w *world) {
		web := w.service("web", ready(w.a1))
		rival := w.newRival()
		w.must(rival.tryLock())
		options := w.options()
		options.Launcher = []string{"unshare", "--pid", "--kill-child", "--mount-proc"}
		proxy := w.launch(w.a, options)
		w.awaitLog("Waiting for the xtables lock.*outside this PID namespace.*hostPID")

		rival.unlock()
		w.must(proxy.WaitReady(w.Context(), patience))
		w.expect(w.client, clusterIP(web), servedBy(w.a1))
	})
}

func TestChangesLandAgainstAGreedyRival(t *testing.T) {
	backendScenario(t, lab.Legacy, func(w *world) {
		web := w.service("web", ready(w.a1))
		rival := w.newRival()
		w.inBackground(func() {
			if rival.tryLock() == nil {
				time.Sleep(450 * time.Millisecond)
				rival.unlock()
			}
			time.Sleep(50 * time.Millisecond)
		})
		w.start()
		for _, pod := range []*lab.Pod{w.b1, w.a2} {
			w.setEndpoints(web, pod.Endpoint)
			w.settle()
			w.expect(w.client, clusterIP(web), servedBy(pod))
		}
	})
}

func TestUnderChurnTheLockIsMostlyFree(t *testing.T) {
	backendScenario(t, lab.Legacy, func(w *world) {
		web := w.service("web", ready(w.a1))
		dir := w.TempDir()
		w.wrapBoth(dir, `case "$*" in *--test*) ;; *) sleep 0.1 ;; esac`) // As with large tables.
		w.startWrapped(dir)

		// Endpoints come and go, and with the local ones, chains do.
		const writes = 30
		start, before := time.Now(), w.series("sluice_writes_total")
		turn := 0
		w.eventually(func() error {
			turn++
			w.setEndpoints(web, []*lab.Pod{w.a1, w.b1, w.a2}[turn%3].Endpoint, vanished(1+turn%200))
			return w.checkSeries("sluice_writes_total", before+writes, math.Inf(1))
		})
		// The rests of the last few writes are still to come. A busy machine can only make it longer.
		if took, least := time.Since(start), 2*(writes-4)*100*time.Millisecond; took < least {
			w.Errorf("%d holds of the lock in %v leave less than as much time for others", writes, took)
		}
	})
}

func TestAKillInTheMidstOfAWriteLeavesNoLockAndNoWriter(t *testing.T) {
	iptablesScenario(t, func(w *world) {
		web := w.service("web", ready(w.a1))
		stall := fault{w, w.TempDir()}
		pidFile := filepath.Join(stall.dir, "pid")
		w.wrap(stall.dir, lab.IPv4,
			fmt.Sprintf(`if [ -e '%s/on' ]; then echo $$ >'%s'; exec sleep 300; fi`, stall.dir, pidFile))
		proxy := w.startWrapped(stall.dir, neverCompare)
		w.settle()

		stall.on()
		w.setEndpoints(web, w.b1.Endpoint)
		var pid int
		w.eventually(func() error {
			text, readErr := os.ReadFile(pidFile)
			var err error
			pid, err = strconv.Atoi(strings.TrimSpace(string(text)))
			return errors.Join(readErr, err)
		})
		rival := w.newRival()
		if w.backend == lab.Legacy && rival.tryLock() == nil {
			w.Fatal("a writer runs without the lock")
		}

		proxy.Kill()
		w.eventually(rival.tryLock)
		w.eventually(func() error {
			if isRunning(pid) {
				return fmt.Errorf("the writer, pid %d, still runs", pid)
			}
			return nil
		})
		rival.unlock()
		w.start()
		w.expect(w.client, clusterIP(web), servedBy(w.b1))
	})
}

func isRunning(pid int) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := process.Stat()
	return err == nil && stat.State != "Z"
}
