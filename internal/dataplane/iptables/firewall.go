package iptables

import (
	"context"
	"math"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/extensions"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Firewall keeps a mode's part in the node's iptables firewall, in one family,
// while another data plane serves the Services: an accept in one table does not
// undo a drop in another. A node without iptables is served all the same.
type Firewall struct {
	backend    func(context.Context) (iptrestore.Backend, error)
	syncPeriod time.Duration
	wake       chan struct{}

	mu      sync.Mutex
	plan    *plan.Plan // nil before the first commit
	touched map[plan.Frontend]bool
	waiting func() // the last caller of Follow

	// The rest belongs to Run.
	writer *iptrestore.Writer // nil until iptables has been found
	rules  rules.Firewall
}

// NewFirewall returns a Firewall that does nothing until Run.
func NewFirewall(backend func(context.Context) (iptrestore.Backend, error), syncPeriod time.Duration) *Firewall {
	return &Firewall{
		backend: backend, syncPeriod: syncPeriod, wake: make(chan struct{}, 1), touched: map[plan.Frontend]bool{},
	}
}

// Follow takes a committed plan, and does not block. tried, unless it is nil or
// the next call brings another, is called after the next attempt to write.
func (f *Firewall) Follow(p *plan.Plan, touched []plan.Frontend, tried func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.plan = p
	if tried != nil {
		f.waiting = tried
	}
	for _, frontend := range touched {
		f.touched[frontend] = true
	}
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

func (f *Firewall) take() (p *plan.Plan, touched []plan.Frontend, tried func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for frontend := range f.touched {
		touched = append(touched, frontend)
	}
	tried, f.waiting, f.touched = f.waiting, nil, map[plan.Frontend]bool{}
	return f.plan, touched, tried
}

// Run writes and repairs the rules until ctx ends. They stay afterwards.
func (f *Firewall) Run(ctx context.Context) {
	logger := klog.FromContext(ctx)
	checks := time.NewTicker(time.Second)
	defer checks.Stop()
	reopen := wait.Backoff{Duration: time.Second, Factor: 2, Cap: 5 * time.Minute, Steps: math.MaxInt}
	var reopenAt time.Time
	var compared <-chan struct{}
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-f.wake:
		case <-compared:
			f.check(ctx)
		case <-checks.C:
			f.check(ctx)
		}
		p, touched, tried := f.take()
		var err error
		if p != nil && f.writer == nil && time.Now().After(reopenAt) {
			touched, err = f.open(ctx, p)
			reopenAt = time.Now().Add(reopen.Step())
		}
		if f.writer != nil {
			compared, err = f.writer.Compared(), f.write(ctx, p, touched)
		}
		if err != nil && !failing && ctx.Err() == nil {
			logger.Error(err, "Cannot write the mode's rules in iptables, which pass a policy of DROP; retrying")
		}
		failing = err != nil || failing && (f.writer == nil || f.writer.Dirty())
		if tried != nil {
			tried()
		}
	}
}

// open returns all the frontends of a plan, which are new to the writer.
func (f *Firewall) open(ctx context.Context, p *plan.Plan) (all []plan.Frontend, err error) {
	backend, err := f.backend(ctx)
	if err != nil {
		return nil, err
	}
	kernel, err := iptrestore.Open(ctx, backend, p.Node.Family)
	if err != nil {
		return nil, err
	}
	o := rules.Options{Policy: p.Node.Policy, Liberal: conntrackIsLiberal()}
	if o.Lacks, _, err = extensions.Probe(ctx, kernel); err != nil {
		return nil, err
	}
	f.rules = rules.NewFirewall(o)
	f.writer, err = iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: rules.FirewallOwned(), Jumps: rules.FirewallJumps(o), ComparePeriod: f.syncPeriod, Background: true,
	})
	for frontend := range p.Frontends() {
		all = append(all, frontend)
	}
	return all, err
}

func (f *Firewall) check(ctx context.Context) {
	if f.writer == nil {
		return
	}
	found, err := f.writer.Watch(ctx)
	if logger := klog.FromContext(ctx); len(found) > 0 {
		logger.Info("Repairing the mode's rules in iptables", "drift", iptrestore.Summarize(found, nil))
	} else if err != nil {
		logger.V(2).Info("Cannot compare the mode's rules in iptables with the kernel's", "err", err)
	}
}

func (f *Firewall) write(ctx context.Context, p *plan.Plan, touched []plan.Frontend) (err error) {
	for _, chain := range f.rules.Follow(p, touched) {
		if texts, wanted := f.rules.Chain(chain); !wanted {
			f.writer.Delete(chain)
		} else if err := f.writer.Set(chain, texts); err != nil {
			return err
		}
	}
	rest := time.Until(f.writer.NotBefore())
	switch {
	case f.writer.Backoff() > 0 && rest > 0: // A later check comes back here.
	case f.writer.Dirty():
		select {
		case <-ctx.Done():
		case <-time.After(rest):
			_, err = f.writer.Apply(ctx, nil)
		}
	case f.writer.HasGarbage() && rest <= 0:
		_, err = f.writer.Collect(ctx)
	}
	return err
}
