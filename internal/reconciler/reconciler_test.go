package reconciler

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/internal/model"
)

const ms = time.Millisecond

// play runs each scenario on a plane that has cheap deletes, and on one that has not.
func play(t *testing.T, scenarios map[string]func(*world)) {
	for name, scenario := range scenarios {
		for _, cheapDeletes := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/cheap deletes %t", name, cheapDeletes), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					w := newWorld(t)
					w.features.CheapDeletes = cheapDeletes
					scenario(w)
				})
			})
		}
	}
}

// started has the Services a and b in the kernel, and has rested.
func (w *world) started() {
	w.set("a", 1, 2)
	w.set("b", 3)
	w.start()
	w.expectCalls("rewrite")
}

func TestPacing(t *testing.T) {
	play(t, map[string]func(*world){
		"nothing is written before the first lists": func(w *world) {
			w.garbage, w.drift = true, []string{"flushed"}
			w.start()
			w.expectCalls("")
		},
		"an idle reconciler writes at once, and changes gather during its rest": func(w *world) {
			w.started()
			w.set("c", 4)
			w.pass(writeTime)
			w.expectKernel("a=1,2 b=3 c=4")
			for _, name := range []string{"d", "e", "f"} {
				w.set(name, 5)
				w.pass(30 * ms)
			}
			w.expectCalls("rewrite")
			w.pass(time.Second)
			w.expectCalls("rewrite")
			w.expectKernel("a=1,2 b=3 c=4 d=5 e=5 f=5")
		},
		"an addition waits for the least period, a removal and a repair do not": func(w *world) {
			w.minSyncPeriod = time.Hour
			w.started()
			w.set("a", 1, 2, 3)
			w.pass(time.Minute)
			w.expectKernel("a=1,2 b=3")
			w.set("b", 4)
			w.pass(writeTime)
			w.expectKernel("a=1,2,3 b=4")
			w.flush()
			w.pass(checkPeriod + 2*writeTime)
			w.expectKernel("a=1,2,3 b=4")
			if !w.commit.Rescan {
				w.Error("flows are not scanned after a repair")
			}
		},
		"an endpoint is withdrawn first where that is cheap": func(w *world) {
			w.started()
			w.set("a", 1)
			w.pass(writeTime)
			w.expectKernel("a=1 b=3")
			w.pass(time.Second)
			w.expectCalls(map[bool]string{true: "withdraw rewrite", false: "rewrite"}[w.features.CheapDeletes])
		},
		"a removal skips the rest unless that is for a lock, but not time after time": func(w *world) {
			w.started()
			w.set("c", 4)
			w.pass(writeTime + ms)
			w.set("b", 5)
			w.pass(writeTime)
			w.expectKernel(map[bool]string{true: "a=1,2 b=5 c=4", false: "a=1,2 b=3 c=4"}[w.features.CheapDeletes])
			w.calls = nil
			for i := range 100 {
				w.set("b", 6+i)
				w.pass(20 * ms)
			}
			if writes := w.count("rewrite"); writes < 9 || writes > 12 {
				w.Errorf("%d writes in 2 s, want about half of the time", writes)
			}
		},
		"one write after a long wait for the lock has the newest state": func(w *world) {
			w.started()
			w.busyUntil, w.garbage = time.Now().Add(30*time.Second), true
			for i := range 29 {
				w.pass(time.Second)
				w.set("b", 4+i)
			}
			if w.lock == nil || w.lock.Holder != "a rival" || time.Since(w.lock.WaitingSince) < 28*time.Second {
				w.Errorf("the wait is reported as %+v", w.lock)
			}
			w.pass(time.Second + writeTime)
			w.expectKernel("a=1,2 b=32")
			w.pass(time.Second)
			w.expectCalls("rewrite collect")
			if last := w.results[1]; w.lock != nil || last.LockWait < 28*time.Second {
				w.Errorf("afterwards the wait is %+v, and took %v", w.lock, last.LockWait)
			}
		},
		"a write waits for its ports to stop listening, without the lock": func(w *world) {
			w.started()
			w.stopListening = 200 * ms
			w.remove("b")
			w.pass(199 * ms)
			w.expectCalls("")
			if w.locked {
				w.Error("it waits under the lock")
			}
			w.pass(writeTime + ms)
			w.expectKernel("a=1,2")
		},
		"but only briefly": func(w *world) {
			w.started()
			w.stopListening = time.Second
			w.remove("b")
			w.pass(leavingLimit + writeTime)
			w.expectKernel("a=1,2")
			w.pass(time.Second)
		},
		"garbage goes even if changes never stop": func(w *world) {
			w.started()
			w.garbage = true
			for i := 0; i < 20*int(collectDelay.Seconds()+2); i++ {
				w.set("a", 1, 2, 3+i%50)
				w.pass(50 * ms)
			}
			if w.garbage {
				w.Error("it is still there")
			}
		},
	})
}

func TestWhenToCompare(t *testing.T) {
	// A comparison costs 0.1 s.
	expectInAnHour := func(w *world, least, most int) {
		w.Helper()
		w.pass(time.Hour)
		if got := w.count("compare"); got < least || got > most {
			w.Errorf("%d comparisons in an hour, want %d to %d", got, least, most)
		}
	}
	play(t, map[string]func(*world){
		"never if no edit is possible": func(w *world) {
			w.started()
			expectInAnHour(w, 0, 0)
		},
		"once in each sync period": func(w *world) {
			w.syncPeriod, w.doubt.Possible = time.Minute, true
			w.started()
			expectInAnHour(w, 57, 60)
		},
		"unless that takes more than 0.5% of a core": func(w *world) {
			w.syncPeriod, w.doubt.Possible = time.Second, true
			w.started()
			expectInAnHour(w, 160, 180)
		},
		"more often if an edit is likely, but for less than 1%": func(w *world) {
			w.syncPeriod = time.Hour
			w.started()
			w.doubt.Likely = true
			expectInAnHour(w, 280, 340)
		},
		"at once if a packet gets past the rules": func(w *world) {
			w.started()
			w.kernel, w.edits = nil, []string{"edited"}
			w.hits <- struct{}{}
			w.pass(2 * time.Second)
			w.expectKernel("a=1,2 b=3")
		},
	})
}

func TestRetries(t *testing.T) {
	play(t, map[string]func(*world){
		"the backoff doubles up to a limit, blames nobody, and ends": func(w *world) {
			w.started()
			w.fault, w.results = errors.New("out of memory"), nil
			w.set("c", 4)
			w.pass(time.Minute)
			var steps []time.Duration
			for _, result := range w.results[:10] {
				steps = append(steps, result.Failure.Backoff)
			}
			w.expect("the steps", fmt.Sprint(steps), "[100ms 200ms 400ms 800ms 1.6s 3.2s 6.4s 12.8s 15s 15s]")
			w.fault = nil
			w.pass(16 * time.Second)
			w.expectKernel("a=1,2 b=3 c=4")
			if trials := w.count("trial"); trials > 0 || !w.commit.Rescan {
				w.Errorf("%d trials, and the commit is %+v", trials, w.commit)
			}
			w.expectQuarantined("")
		},
		"a kernel that rejects everything blames nobody": func(w *world) {
			w.started()
			w.fault = rejection(model.Name{})
			w.set("c", 4)
			w.pass(time.Minute)
			if writes := w.count("rewrite"); writes > 12 {
				w.Errorf("%d writes in a minute", writes)
			}
			w.fault = nil
			w.pass(16 * time.Second)
			w.expectKernel("a=1,2 b=3 c=4")
			w.expectQuarantined("")
		},
		"a Service that only a failed write had is reported as gone": func(w *world) {
			w.started()
			w.fault, w.commitsAnyway = errors.New("killed"), true
			w.set("c", 4)
			w.pass(time.Second)
			w.commitsAnyway = false
			w.remove("c")
			w.pass(5 * time.Second)
			w.fault = nil
			w.pass(16 * time.Second)
			w.expect("vanished", fmt.Sprint(w.commit.Vanished), "map[10.96.0.3:80/TCP:[10.244.0.4:80]]")
			w.expect("touched", fmt.Sprint(w.commit.Touched), "[10.96.0.3:80/TCP]")
		},
		"so is one that was deleted while no proxy ran": func(w *world) {
			w.preload("old", 7)
			w.remove("old")
			w.started()
			w.expect("vanished", fmt.Sprint(w.commit.Vanished), "map[10.96.0.1:80/TCP:[10.244.0.7:80]]")
		},
		"short-lived Services do not pile up while writes fail": func(w *world) {
			w.started()
			w.fault = errors.New("out of memory")
			for i := range 100 {
				w.set(fmt.Sprint("brief", i), 4)
				w.pass(20 * time.Second)
				w.remove(fmt.Sprint("brief", i))
			}
			if services, frontends := len(w.lastChange.Services), len(w.lastChange.Frontends); services+frontends > 4 {
				w.Errorf("%d Services and %d frontends are staged", services, frontends)
			}
		},
		"a kernel that cannot be read at first blames nobody": func(w *world) {
			w.readFault = rejection(model.Name{})
			w.set("a", 1)
			w.start()
			w.readFault = nil
			w.pass(5 * time.Second)
			w.expectCalls("rewrite")
			w.expectKernel("a=1")
		},
		"deletions that fail back off, and delay no change": func(w *world) {
			w.started()
			w.garbage, w.collectFault = true, errors.New("busy")
			w.pass(time.Minute)
			if attempts := w.count("collect"); attempts < 5 || attempts > 7 {
				w.Errorf("%d attempts in a minute", attempts)
			}
			w.set("c", 4)
			w.pass(5 * writeTime)
			w.expectKernel("a=1,2 b=3 c=4")
		},
	})
}

func TestSearchAndQuarantine(t *testing.T) {
	play(t, map[string]func(*world){
		"a rejected Service keeps its last good rules, still loses endpoints, and returns": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			w.set("a", 1, 2, poisoned)
			w.set("b", 4)
			w.set("new", poisoned)
			w.pass(5 * time.Second)
			w.expectKernel("a=1,2 b=4 new=")
			w.expectQuarantined("a new")
			w.set("a", 2, poisoned)
			w.pass(4 * writeTime)
			w.expectKernel("a=2 b=4 new=")
			w.rejects = hasAffinity
			w.pass(time.Minute)
			w.expectKernel("a=2,66 b=4 new=66")
			w.expectQuarantined("")
		},
		"its trials back off, and an edit brings one forward": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			w.set("a", 1, 2, poisoned)
			w.pass(time.Second + 5*writeTime)
			w.calls = nil
			w.pass(10 * time.Minute)
			if trials := w.count("trial"); trials < 9 || trials > 11 {
				w.Errorf("%d trials in 10 minutes", trials)
			}
			w.set("a", 1, 2, 5)
			w.pass(firstRetrial + time.Second)
			w.expectKernel("a=1,2,5 b=3")
			w.expectQuarantined("")
		},
		"it can be deleted, in quarantine or as a suspect": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			w.set("a", 1, 2, poisoned)
			w.pass(5 * time.Second)
			w.set("b", 3, poisoned)
			w.pass(4 * writeTime)
			w.remove("a")
			w.remove("b")
			w.pass(5 * time.Second)
			w.expectKernel("")
			w.expectQuarantined("")
			if len(w.commit.SetAside) > 0 {
				w.Errorf("still set aside: %v", w.commit.SetAside)
			}
		},
		"without its affinity it follows a rollout": func(w *world) {
			w.rejects = hasAffinity
			w.set("sticky", 1)
			w.start()
			w.expectKernel("sticky=1")
			w.set("sticky", 2)
			w.pass(firstRetrial + time.Second)
			w.expectKernel("sticky=2")
			w.expectQuarantined("sticky")
		},
		"it keeps its affinity if that is not the cause": func(w *world) {
			w.rejects = usesPoisoned
			w.set("sticky", 1)
			w.start()
			w.set("sticky", 1, poisoned)
			w.pass(time.Minute)
			w.expectKernel("sticky=1*")
		},
		"many hold up nobody, and return together": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			for i := range 50 {
				w.set(fmt.Sprint("bad", i), poisoned)
			}
			w.pass(time.Second)
			w.set("a", 1, 2, 9)
			w.set("innocent", 8)
			w.pass(time.Second)
			if w.kernel[nameOf("innocent")] == nil || len(w.kernel[nameOf("a")].Ports[0].Cluster) != 3 {
				w.Error("other Services wait for the search")
			}
			if len(w.commit.SetAside) < 40 {
				w.Errorf("only %d are reported as set aside", len(w.commit.SetAside))
			}
			w.pass(10 * time.Minute)
			w.expect("the number in quarantine", fmt.Sprint(len(w.commit.Quarantined)), "50")
			w.rejects, w.calls = hasAffinity, nil
			w.pass(time.Minute)
			w.expectQuarantined("")
			if w.count("rewrite") > 2 {
				w.Error("they returned one by one")
			}
		},
		"a suspect that has lost its endpoints is tried first": func(w *world) {
			for i := range 30 {
				w.set(fmt.Sprint("bad", i), 1)
			}
			w.set("innocent", 1)
			w.start()
			w.rejects = usesPoisoned
			for i := range 30 {
				w.set(fmt.Sprint("bad", i), 1, poisoned)
			}
			w.set("innocent", 2)
			w.pass(12 * writeTime)
			w.expect("its endpoints", fmt.Sprint(w.kernel[nameOf("innocent")].Ports[0].Cluster), "[10.244.0.2:80]")
		},
		"the search goes on while changes never stop": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			w.set("bad", poisoned)
			for i := range 100 {
				w.set("a", 1, 2, 3+i%50)
				w.set("b", 3, 4+i%50)
				w.pass(50 * ms)
			}
			w.expectQuarantined("bad")
		},
		"on an empty kernel the search comes first": func(w *world) {
			w.rejects = usesPoisoned
			w.set("a", 1)
			w.set("bad", poisoned)
			w.start()
			first := w.results[slices.IndexFunc(w.results, func(r Result) bool { return r.Commit != nil })].Commit
			w.expectKernel("a=1 bad=")
			if len(first.SetAside) > 0 || len(first.Quarantined) != 1 {
				w.Errorf("the first commit is %+v", first)
			}
		},
		"after a restart a rejected Service keeps what the kernel had": func(w *world) {
			w.rejects = usesPoisoned
			w.preload("old", 1, 2)
			w.set("old", 1, poisoned)
			w.set("good", 3)
			w.start()
			w.pass(time.Second)
			w.expectKernel("good=3 old=1")
			w.expectQuarantined("old")
		},
		"rules that the kernel no longer takes hold up no repair": func(w *world) {
			w.set("bad", poisoned)
			w.started()
			w.rejects = usesPoisoned
			w.flush()
			w.pass(4 * time.Second)
			w.expectKernel("a=1,2 b=3 bad=")
			w.expectQuarantined("bad")
		},
		"in a repair, changed Services are tried before all": func(w *world) {
			w.started()
			w.rejects, w.drift, w.busyUntil = usesPoisoned, []string{"edited"}, time.Now().Add(2*time.Second)
			w.set("a", 1, 2, poisoned)
			w.pass(5 * time.Second)
			w.expectQuarantined("a")
			w.expect("the largest trial", fmt.Sprint(w.largestTrial), "1")
		},
		"nor do rules that fail only in their own chain": func(w *world) {
			w.started()
			w.rejectsInPlace = usesPoisoned
			w.set("a", 1, 2, poisoned)
			w.pass(3 * time.Second)
			w.expectQuarantined("a")
			w.pass(time.Minute)
			w.set("b", 4)
			w.pass(2 * time.Second)
			w.expectKernel("a=1,2 b=4")
			w.expectQuarantined("a")
		},
		"two flushes that spoil the first writes blame nobody": func(w *world) {
			once := func() func(*model.Resolved) bool {
				times := 0
				return func(r *model.Resolved) bool {
					if usesPoisoned(r) {
						times++
					}
					return usesPoisoned(r) && times == 1
				}
			}
			w.rejects, w.rejectsInPlace = once(), once()
			w.set("a", 1, 2, poisoned)
			w.start()
			w.pass(time.Minute)
			w.expectKernel("a=1,2,66")
			w.expectNobodyWasBlamed()
		},
		"a fault of the node in the midst of a search blames nobody": func(w *world) {
			w.started()
			w.rejects = usesPoisoned
			w.set("a", 1, 2, poisoned)
			w.pass(4 * writeTime)
			w.fault, w.rejects = errors.New("out of memory"), hasAffinity
			w.pass(time.Minute)
			w.fault = nil
			w.pass(16 * time.Second)
			w.expectKernel("a=1,2,66 b=3")
			w.expectNobodyWasBlamed()
		},
	})
}
