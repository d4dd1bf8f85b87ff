package effects

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/reconciler"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/report"
)

// Firewall keeps a mode's rules in iptables beside another data plane. It is the
// queue and the observer of a reconciler of their own, which follows that plane's
// commits. A node without iptables is served all the same.
type Firewall struct {
	open       func(context.Context) (dataplane.Plane, error)
	syncPeriod time.Duration
	changed    chan struct{}
	logger     klog.Logger
	failing    bool
	tried      atomic.Bool

	mu          sync.Mutex
	plan        *plan.Plan // nil before the first Replace
	queued      map[model.Name]bool
	due         bool // a write is
	unavailable bool
}

// NewFirewall returns a Firewall that does nothing until its Effects run.
func NewFirewall(open func(context.Context) (dataplane.Plane, error), syncPeriod time.Duration) *Firewall {
	return &Firewall{open: open, syncPeriod: syncPeriod, changed: make(chan struct{}, 1), queued: map[model.Name]bool{}}
}

// run writes and repairs the rules until ctx ends. They stay afterwards.
func (f *Firewall) run(ctx context.Context) {
	f.logger = klog.FromContext(ctx).WithName("firewall")
	backoff := wait.Backoff{Duration: time.Second, Factor: 2, Cap: 5 * time.Minute, Steps: math.MaxInt}
	_ = backoff.DelayFunc().Until(klog.NewContext(ctx, f.logger), true, true, func(ctx context.Context) (bool, error) {
		plane, err := f.open(ctx)
		f.mu.Lock()
		f.unavailable = err != nil
		f.mu.Unlock()
		if err == nil {
			reconciler.New(reconciler.Config{Queue: f, Plane: plane, Observer: f, SyncPeriod: f.syncPeriod}).Run(ctx)
		} else if ctx.Err() == nil {
			f.Wrote(reconciler.Result{Failure: &reconciler.Failure{Err: err}})
		}
		return err == nil, nil
	})
}

// Tried reports whether the first attempt to write has ended. It is true of a nil Firewall.
func (f *Firewall) Tried() bool { return f == nil || f.tried.Load() }

// Replace takes a plan that need not follow from the last one. A takeover gives it one ahead of the first commit.
func (f *Firewall) Replace(p *plan.Plan) {
	f.mu.Lock()
	last := cmp.Or(f.plan, p)
	f.mu.Unlock()
	names := map[model.Name]bool{}
	for _, either := range []*plan.Plan{last, p} {
		for name := range either.Services() {
			names[name] = true
		}
	}
	f.follow(p, names)
}

// follow queues those of the changed Services whose frontends differ from the last plan's.
func (f *Firewall) follow(p *plan.Plan, changed map[model.Name]bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.due = f.due || f.plan == nil
	for name := range changed {
		if f.plan == nil || !slices.Equal(frontends(f.plan, name), frontends(p, name)) {
			f.queued[name], f.due = true, true
		}
		if f.unavailable && p.Service(name) == nil { // No rule was ever written for it.
			delete(f.queued, name)
		}
	}
	f.plan = p
	wakeup.Send(f.changed)
}

func frontends(p *plan.Plan, name model.Name) (list []plan.Frontend) {
	for frontend := range plan.Claims(p.Service(name)) {
		list = append(list, frontend)
	}
	return list
}

// Changed implements reconciler.Queue, as do the next four.
func (f *Firewall) Changed() <-chan struct{} { return f.changed }

func (f *Firewall) Backlog() reconciler.Backlog {
	f.mu.Lock()
	defer f.mu.Unlock()
	return reconciler.Backlog{Node: f.due}
}

func (*Firewall) Peek() []reconciler.Service { return nil }

func (*Firewall) Current(model.Name) *model.Resolved { return nil }

func (f *Firewall) Take() reconciler.Batch {
	f.mu.Lock()
	defer f.mu.Unlock()
	batch := reconciler.Batch{Node: f.plan.Node}
	for name := range f.queued {
		batch.Services = append(batch.Services, reconciler.Service{Name: name, Resolved: f.plan.Service(name)})
	}
	f.queued, f.due = map[model.Name]bool{}, false
	return batch
}

// Wrote implements reconciler.Observer, as do the rest.
func (f *Firewall) Wrote(result reconciler.Result) {
	if result.Failure != nil && !f.failing {
		f.logger.Error(result.Failure.Err,
			"Cannot write the mode's rules in iptables, which pass a policy of DROP; retrying")
	}
	f.failing = result.Failure != nil
	f.tried.Store(true)
}

func (f *Firewall) Drifted(drift []string) {
	f.logger.Info("Repairing the mode's rules in iptables", "drift", drift[0])
}

func (*Firewall) Adopted(dataplane.Adopted)               {}
func (*Firewall) Checked()                                {}
func (*Firewall) Waiting(*report.Lock, time.Duration)     {}
func (*Firewall) Leaving([]plan.Frontend) <-chan struct{} { return nil }
func (*Firewall) Writing() (over func())                  { return func() {} }
