// Package takeover makes Sluice the node's only Service proxy, in three steps:
//
//  1. It waits until no other proxy is at work.
//  2. The data plane writes its rules, beside any that were left elsewhere.
//  3. It retires those others: an nftables table, an iptables backend, IPVS.
//
// Open flows survive the last step, because conntrack holds their translation.
// IPVS holds its own, and so is drained.
package takeover

import (
	"context"
	"maps"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/host/otherproxy"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/wakeup"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// waitPeriod is short because nobody follows changes once the other proxy has left.
	waitPeriod = 250 * time.Millisecond
	lookPeriod = 10 * time.Second
)

// Config configures a Takeover.
type Config struct {
	// Backend is that of the data plane in use, and Mode the proxy mode.
	Backend, Mode string
	// FirewallBackend finds where the mode's part in the firewall is kept beside the
	// nftables data plane. It is nil if there is none.
	FirewallBackend func(context.Context) (iptrestore.Backend, error)
	// MetricsAddress is where a kube-proxy with the same settings would serve.
	MetricsAddress string
	// Wait and Retire turn the first and the last step on.
	Wait, Retire bool
	Drain        ipvs.Drain
	// OnRetired is called when a family's leftovers are gone. Until then they
	// may have sent flows to endpoints that no longer serve.
	OnRetired func(ipfamily.Family)
}

// Takeover is one run's dealings with other proxies. It is safe for concurrent use.
type Takeover struct {
	config  Config
	looking sync.Mutex // lets one task at a time use the watcher
	watcher *otherproxy.Watcher
	// Each wakes one task.
	lookAgain, surveyAgain, drainAgain chan struct{}

	mu    sync.Mutex
	other *report.OtherProxy
	// plans has the last commit of each family that has one.
	plans map[ipfamily.Family]*plan.Plan
	// due has the families whose leftovers are known to have no author any more.
	// Rules that appear later are somebody's, and are only reported.
	due map[ipfamily.Family]bool
	// untried has the families whose first commit no attempt at retiring has followed yet.
	untried   map[ipfamily.Family]bool
	drainDue  bool
	leftovers []report.Leftover
	drain     *report.Drain
}

// New looks at nothing yet.
func New(config Config) *Takeover {
	return &Takeover{
		config: config, watcher: otherproxy.NewWatcher(config.Mode, config.MetricsAddress),
		lookAgain: make(chan struct{}, 1), surveyAgain: make(chan struct{}, 1), drainAgain: make(chan struct{}, 1),
		plans: map[ipfamily.Family]*plan.Plan{}, due: map[ipfamily.Family]bool{}, untried: map[ipfamily.Family]bool{},
	}
}

// Run calls serve once this proxy may write, and meanwhile looks after the rest.
// serve must return when ctx ends; only then may a waiting Sluice begin.
func (t *Takeover) Run(ctx context.Context, serve func()) {
	defer t.watcher.Close()
	for t.look(ctx, t.config.Wait) && t.config.Wait {
		if !sleep(ctx, waitPeriod, nil) {
			return
		}
	}
	t.mu.Lock()
	t.drainDue = t.config.Retire
	t.mu.Unlock()
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for sleep(ctx, lookPeriod, t.lookAgain) {
			t.look(ctx, false)
		}
	})
	tasks.Go(func() { t.retireLoop(ctx) })
	tasks.Go(func() { t.drainLoop(ctx) })
	serve()
	tasks.Wait()
}

// look reports whether another proxy is at work.
func (t *Takeover) look(ctx context.Context, waiting bool) bool {
	t.looking.Lock()
	defer t.looking.Unlock()
	found := t.watcher.Look(ctx)
	if ctx.Err() != nil {
		return true // A look that was cut short proves nothing.
	}
	t.mu.Lock()
	known := t.other
	t.other = nil
	if found != nil {
		t.other = &report.OtherProxy{
			Name: found.Name, Mode: found.Mode, Evidence: found.Evidence, Since: time.Now(), Waiting: waiting,
		}
		if known != nil {
			t.other.Since = known.Since
		}
	} else if known != nil {
		t.drainDue = t.config.Retire
		for family := range t.plans {
			t.due[family] = t.config.Retire
		}
	}
	t.mu.Unlock()
	switch logger := klog.FromContext(ctx); {
	case found != nil && known == nil && waiting:
		logger.Error(nil,
			"Another proxy is at work on this node, so Sluice writes nothing until it has left. "+
				"SLUICE_WAIT_FOR_OTHER_PROXY=false overrides this", "proxy", found.String())
	case found != nil && known == nil:
		logger.Error(nil,
			"Another proxy is at work on this node, and the two may undo each other's rules. Stop one of them",
			"proxy", found.String())
	case found == nil && known != nil:
		logger.Info("The other proxy has left", "proxy", known.Name)
		wakeup.Send(t.surveyAgain)
		wakeup.Send(t.drainAgain)
	}
	return found != nil
}

// Prepare comes before a family's first write. It keeps what is left of the ipvs
// mode from getting in the way of connections, new or open.
func (t *Takeover) Prepare(ctx context.Context, node plan.Policy) {
	if !ipvs.Present() {
		return
	}
	logger := klog.FromContext(ctx)
	// Only the drain removes those routes again. An address that stays local needs none.
	if t.config.Retire && !node.MakesAddressesLocal() {
		if err := ipvs.FixSources(node.Family, node.NodeIP); err != nil {
			logger.Error(err, "The node's own connections to Services may fail until IPVS is drained")
		}
	}
	if t.config.Backend == nftablesBackend {
		return
	}
	if err := inBackend(ctx, iptrestore.Backend(t.config.Backend), node.Family, func(kernel *iptrestore.Kernel) error {
		return exemptOpenConnections(ctx, kernel)
	}); err != nil {
		logger.Error(err, "Connections that IPVS carries to load balancers with source ranges may be cut")
	}
}

// Committed says that the kernel has a plan. It does not block.
func (t *Takeover) Committed(p *plan.Plan) {
	t.mu.Lock()
	defer t.mu.Unlock()
	family := p.Node.Family
	if t.plans[family] == nil {
		t.due[family], t.untried[family] = t.config.Retire, t.config.Retire
		wakeup.Send(t.surveyAgain)
		wakeup.Send(t.drainAgain)
	}
	t.plans[family] = p
}

// Disturbed says that another program has changed the rules, and whether they
// are now kube-proxy's. It does not block.
func (t *Takeover) Disturbed(byKubeProxy bool) {
	if byKubeProxy {
		t.watcher.SawRewrite()
	}
	wakeup.Send(t.lookAgain)
	wakeup.Send(t.surveyAgain)
}

// Waiting reports whether another proxy keeps this one from writing.
func (t *Takeover) Waiting() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.other != nil && t.other.Waiting
}

// Retiring reports whether the first attempt at a family's leftovers is under
// way. Until it ends they may hide this proxy's rules, which is then not ready.
func (t *Takeover) Retiring() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.other == nil && (t.untried[ipfamily.IPv4] || t.untried[ipfamily.IPv6])
}

// Describe fills in a status's OtherProxy, Leftovers and Drain.
func (t *Takeover) Describe(status *report.Status) {
	t.mu.Lock()
	defer t.mu.Unlock()
	status.OtherProxy, status.Leftovers, status.Drain = t.other, t.leftovers, t.drain
}

// Notes says why the kernel may not do what this proxy's rules say.
func (t *Takeover) Notes() (notes []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.other != nil {
		notes = append(notes, t.other.String()+" is at work on this node, and its rules may come first")
	}
	for _, l := range t.leftovers {
		if l != ipvsLeftover { // IPVS sees only what no rule has translated.
			notes = append(notes,
				"leftover Service rules in "+l.Where+" may come first, and send the connection elsewhere")
		}
	}
	return notes
}

func (t *Takeover) committedPlans() map[ipfamily.Family]*plan.Plan {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.plans)
}

// sleep reports whether ctx is still live after the period or a signal on woken.
func sleep(ctx context.Context, period time.Duration, woken <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-woken:
	case <-time.After(period):
	}
	return ctx.Err() == nil
}
