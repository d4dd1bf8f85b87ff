package reconciler

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// A write or a trial takes this long, and earns as long a rest.
const writeTime = 100 * time.Millisecond

// world is a Reconciler's Queue, Plane and Observer, on synctest's clock.
type world struct {
	*testing.T
	features                  dataplane.Features
	syncPeriod, minSyncPeriod time.Duration

	mu      sync.Mutex // Whoever runs has it, the test or the Reconciler.
	changed chan struct{}

	objects map[model.Name]*model.Service
	wanted  map[model.Name]*model.Resolved
	queued  map[model.Name]bool // true until seen

	weights WeightQueue

	kernel map[model.Name]*model.Resolved
	// rejects says which Services the kernel does not take, and rejectsInPlace which
	// it takes in a trial but not in a write.
	rejects, rejectsInPlace func(*model.Resolved) bool
	// fault fails every write and trial. With commitsAnyway a write still has its effect.
	fault         error
	commitsAnyway bool
	readFault     error
	collectFault  error
	// drift is for any Check to find, and edits for a comparison.
	drift, edits []string
	doubt        dataplane.Findings
	comparedAt   time.Time
	hits         chan struct{}
	garbage      bool
	busyUntil    time.Time
	locked       bool
	cost         dataplane.Cost
	// stopListening is how long Leaving takes.
	stopListening time.Duration

	calls        []string // of the plane, such as "rewrite", "trial" and "collect"
	largestTrial int
	lastChange   dataplane.Change
	results      []Result
	commit       *Commit
	lock         *report.Lock
}

func newWorld(t *testing.T) *world {
	never := func(*model.Resolved) bool { return false }
	w := &world{
		T: t, features: dataplane.Features{Writes: &budget.Budget{Share: 0.5}}, changed: make(chan struct{}, 1),
		hits:    make(chan struct{}, 1),
		objects: map[model.Name]*model.Service{}, wanted: map[model.Name]*model.Resolved{},
		queued: map[model.Name]bool{}, kernel: map[model.Name]*model.Resolved{}, rejects: never, rejectsInPlace: never,
	}
	w.mu.Lock()
	return w
}

// start runs the Reconciler for long enough to have written what it can.
func (w *world) start() {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), klog.Logger{}))
	r := New(Config{
		Queue: w, Plane: w, Observer: w, SyncPeriod: w.syncPeriod, MinSyncPeriod: w.minSyncPeriod, Hits: w.hits,
		Weights: w.weights,
	})
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx) })
	w.Cleanup(func() {
		w.mu.Unlock()
		cancel()
		running.Wait()
	})
	w.pass(1500 * time.Millisecond)
}

// pass lets time go by.
func (w *world) pass(d time.Duration) {
	w.mu.Unlock()
	defer w.mu.Lock()
	time.Sleep(d)
	synctest.Wait()
}

func (w *world) enter() (leave func()) {
	w.mu.Lock()
	return w.mu.Unlock
}

func nameOf(text string) model.Name { return model.Name{Namespace: "ns", Name: text} }

func endpoint(n int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 0, byte(n)}), 80)
}

// poisoned is the endpoint that uses reports.
const poisoned = 66

func usesPoisoned(r *model.Resolved) bool {
	return model.Contains(r.Ports[0].Cluster, endpoint(poisoned))
}
func hasAffinity(r *model.Resolved) bool { return r.Service.AffinitySeconds > 0 }

// set gives a Service these endpoints, which must ascend. One whose name starts
// with "sticky" has affinity.
func (w *world) set(text string, endpoints ...int) {
	name := nameOf(text)
	if w.objects[name] == nil {
		n := len(w.objects) + 1
		w.objects[name] = &model.Service{
			Name: name, UID: types.UID(text),
			ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 96, byte(n >> 8), byte(n)})},
			Ports:      []model.ServicePort{{Protocol: model.TCP, Port: 80}},
		}
		if strings.HasPrefix(text, "sticky") {
			w.objects[name].AffinitySeconds = 60
		}
	}
	port := model.Port{ServicePort: w.objects[name].Ports[0]}
	for _, n := range endpoints {
		port.Cluster = append(port.Cluster, endpoint(n))
	}
	port.Serving = port.Cluster
	service := w.objects[name]
	w.put(name, &model.Resolved{Service: service, ClusterIP: service.ClusterIPs[0], Ports: []model.Port{port}})
}

func (w *world) remove(text string) { w.put(nameOf(text), nil) }

func (w *world) put(name model.Name, r *model.Resolved) {
	w.wanted[name], w.queued[name] = r, true
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// preload leaves a Service in the kernel, as an earlier proxy would.
func (w *world) preload(text string, endpoints ...int) {
	w.set(text, endpoints...)
	w.kernel[nameOf(text)] = w.wanted[nameOf(text)]
}

// expectKernel takes a text such as "a=1,2 b= sticky=3*", with a star for affinity.
func (w *world) expectKernel(want string) {
	w.Helper()
	var got []string
	for _, name := range slices.SortedFunc(maps.Keys(w.kernel), model.CompareNames) {
		var numbers []string
		for _, e := range w.kernel[name].Ports[0].Cluster {
			numbers = append(numbers, fmt.Sprint(e.Addr().As4()[3]))
		}
		text := name.Name + "=" + strings.Join(numbers, ",")
		if hasAffinity(w.kernel[name]) {
			text += "*"
		}
		got = append(got, text)
	}
	w.expect("the kernel", strings.Join(got, " "), want)
}

func (w *world) expectQuarantined(want string) {
	w.Helper()
	var got []string
	for _, q := range w.commit.Quarantined {
		got = append(got, strings.TrimPrefix(q.Service, "ns/"))
	}
	w.expect("in quarantine", strings.Join(got, " "), want)
}

func (w *world) expectNobodyWasBlamed() {
	w.Helper()
	if slices.ContainsFunc(w.results, func(r Result) bool { return r.Commit != nil && r.Commit.Quarantined != nil }) {
		w.Error("a Service was in quarantine")
	}
}

// expectCalls checks those since it was last called.
func (w *world) expectCalls(want string) {
	w.Helper()
	w.expect("the plane's calls", strings.Join(w.calls, " "), want)
	w.calls = nil
}

func (w *world) expect(what, got, want string) {
	w.Helper()
	if got != want {
		w.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// count returns the number of calls of a kind, and starts over.
func (w *world) count(kind string) int {
	calls := slices.DeleteFunc(w.calls, func(call string) bool { return call != kind })
	w.calls = nil
	return len(calls)
}

// The Queue.

func (w *world) Changed() <-chan struct{} { return w.changed }

func (w *world) Backlog() Backlog {
	defer w.enter()()
	return Backlog{Services: len(w.queued) > 0, Unseen: slices.Contains(slices.Collect(maps.Values(w.queued)), true)}
}

func (w *world) Peek() (services []Service) {
	defer w.enter()()
	for name, unseen := range w.queued {
		if unseen {
			services, w.queued[name] = append(services, Service{name, w.wanted[name]}), false
		}
	}
	return services
}

func (w *world) Take() (batch Batch) {
	defer w.enter()()
	for name := range w.queued {
		batch.Services = append(batch.Services, Service{name, w.wanted[name]})
	}
	clear(w.queued)
	return batch
}

func (w *world) Current(name model.Name) *model.Resolved {
	defer w.enter()()
	return w.wanted[name]
}

// The Plane.

func (w *world) Features() dataplane.Features { return w.features }
func (*world) Ready() <-chan struct{}         { return nil }
func (*world) Close()                         {}

func (w *world) Read(context.Context) (dataplane.Adopted, error) {
	defer w.enter()()
	if w.readFault != nil {
		return dataplane.Adopted{}, w.readFault
	}
	found := dataplane.Adopted{Endpoints: map[plan.Frontend][]netip.AddrPort{}}
	for _, service := range w.kernel {
		for frontend, claim := range plan.Claims(service) {
			found.Endpoints[frontend] = claim.Port.Cluster
		}
	}
	return found, nil
}

func (w *world) Lock(_ context.Context, patience time.Duration) error {
	defer w.enter()()
	if w.locked {
		w.Error("the lock was not given back")
	}
	wait := time.Until(w.busyUntil)
	w.sleep(min(wait, patience))
	if wait > patience {
		return &dataplane.Busy{Holder: "a rival"}
	}
	w.locked = true
	return nil
}

func (w *world) Unlock() dataplane.Cost {
	defer w.enter()()
	cost := w.cost
	w.locked, w.cost = false, dataplane.Cost{}
	return cost
}

func (w *world) sleep(d time.Duration) {
	w.mu.Unlock()
	defer w.mu.Lock()
	time.Sleep(d)
}

func (w *world) work(call string, took time.Duration, charged bool) {
	if !w.locked {
		w.Errorf("%s without the lock", call)
	}
	w.calls, w.cost = append(w.calls, call), dataplane.Cost{Transactions: 1, CPU: took}
	if charged {
		w.cost.Charge = took
	}
	w.sleep(took)
}

func rejection(named model.Name) error {
	return &dataplane.Error{Err: errors.New("no"), Cause: dataplane.Rejected, Service: named}
}

func (w *world) Apply(_ context.Context, change dataplane.Change) (dataplane.Applied, error) {
	defer w.enter()()
	if change.Withdrawal {
		w.work("withdraw", time.Millisecond, false)
	} else {
		w.work("rewrite", writeTime, true)
	}
	w.lastChange = change
	if w.fault != nil && !w.commitsAnyway {
		return dataplane.Applied{}, w.fault
	}
	next := maps.Collect(change.Plan.Services())
	for name, service := range next {
		switch {
		case service == w.kernel[name]:
		case w.rejects(service):
			return dataplane.Applied{}, rejection(model.Name{})
		case w.rejectsInPlace(service):
			return dataplane.Applied{}, rejection(name)
		}
	}
	w.kernel = next
	return dataplane.Applied{}, w.fault
}

func (w *world) Try(_ context.Context, _ plan.Node, services []*model.Resolved) error {
	defer w.enter()()
	w.work("trial", writeTime, true)
	w.largestTrial = max(w.largestTrial, len(services))
	if w.fault == nil && slices.ContainsFunc(services, w.rejects) {
		return rejection(model.Name{})
	}
	return w.fault
}

func (w *world) Collect(context.Context) error {
	defer w.enter()()
	w.work("collect", writeTime, true)
	w.garbage = w.collectFault != nil
	return w.collectFault
}

func (w *world) GarbageAt() (time.Time, bool) {
	defer w.enter()()
	return time.Time{}, w.garbage
}

// Withdrawn can take out any endpoints but the last.
func (w *world) Withdrawn(name model.Name, next *model.Resolved) *model.Resolved {
	defer w.enter()()
	if !w.features.CheapDeletes || next == nil || !plan.LosesEndpoints(w.kernel[name], next) {
		return nil
	}
	if left := HeldBack(w.kernel[name], next); len(left.Ports[0].Cluster) > 0 {
		return left
	}
	return nil
}

// Check takes a second for a comparison, of which a tenth is CPU time.
func (w *world) Check(_ context.Context, compare bool) (dataplane.Findings, error) {
	defer w.enter()()
	switch {
	case compare && w.comparedAt.IsZero():
		w.calls, w.comparedAt = append(w.calls, "compare"), time.Now().Add(time.Second)
	case !w.comparedAt.IsZero() && !time.Now().Before(w.comparedAt):
		w.drift, w.edits, w.comparedAt = append(w.drift, w.edits...), nil, time.Time{}
	}
	found := w.doubt
	found.Drift, found.Comparing, found.Cost = w.drift, !w.comparedAt.IsZero(), 100*time.Millisecond
	w.drift = nil
	return found, nil
}

func (w *world) flush() { w.kernel, w.drift = map[model.Name]*model.Resolved{}, []string{"flushed"} }

// The Observer.

func (*world) Adopted(dataplane.Adopted) {}
func (*world) Checked()                  {}
func (*world) Drifted([]string)          {}
func (*world) Writing() (over func())    { return func() {} }

func (w *world) Waiting(lock *report.Lock, _ time.Duration) {
	defer w.enter()()
	w.lock = lock
}

func (w *world) Leaving(frontends []plan.Frontend) <-chan struct{} {
	defer w.enter()()
	if len(frontends) == 0 || w.stopListening == 0 {
		return nil
	}
	stopped := make(chan struct{})
	time.AfterFunc(w.stopListening, func() { close(stopped) })
	return stopped
}

func (w *world) Wrote(result Result) {
	defer w.enter()()
	w.results = append(w.results, result)
	if result.Commit != nil {
		w.commit = result.Commit
	}
}
