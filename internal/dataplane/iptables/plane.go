package iptables

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/iptables/trace"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// plane is the dataplane.Plane for one IP family.
type plane struct {
	features dataplane.Features
	options  rules.Options
	locks    bool // the backend has the xtables lock
	writer   *iptrestore.Writer
	rules    *rules.Ruleset // nil before the first Apply
	sets     *ipset.Keeper  // nil in a firewall

	outOfSets sync.Once // logs it

	// started says that chains are wanted, and unsure that the kernel may have lost
	// any of them, by drift or in a failed write.
	started, unsure, comparing bool
}

func (p *plane) Features() dataplane.Features { return p.features }

func (p *plane) Ready() <-chan struct{} { return p.writer.Compared() }

func (*plane) Close() {}

// Read understands kube-proxy's rules too.
func (p *plane) Read(ctx context.Context) (dataplane.Adopted, error) {
	if err := p.writer.Load(ctx); err != nil {
		return dataplane.Adopted{}, p.explain(err)
	}
	found := dataplane.Adopted{
		Endpoints: map[plan.Frontend][]netip.AddrPort{},
		Rules:     p.writer.ConfirmedCount(rules.NAT) + p.writer.ConfirmedCount(rules.Filter),
	}
	for frontend, chain := range trace.Frontends(p.writer.Confirmed) {
		found.Endpoints[frontend] = trace.Endpoints(p.writer.Confirmed, chain)
	}
	return found, nil
}

// dispatchInKernel returns nat KUBE-SERVICES, whose rules tell which proxy wrote last.
func (p *plane) dispatchInKernel() []string {
	texts, _ := p.writer.Confirmed(iptrestore.Chain{Table: rules.NAT, Name: rules.Services})
	return texts
}

func (p *plane) Lock(ctx context.Context, patience time.Duration) error {
	err := p.writer.Lock(ctx, patience)
	if busy, ok := errors.AsType[*iptrestore.Error](err); ok && busy.Cause == iptrestore.CauseLock {
		return &dataplane.Busy{Holder: busy.Holder.String()}
	}
	return p.explain(err)
}

func (p *plane) Unlock() dataplane.Cost {
	c := p.writer.Unlock()
	cost := dataplane.Cost{
		Transactions: c.Restores, TooLong: c.TooLong, Written: c.Rules,
		Duration: c.Duration, CPU: c.CPU, LockHold: c.LockHold,
	}
	switch {
	case p.locks: // An old iptables takes the lock itself, for as long as it runs.
		cost.Charge = cmp.Or(c.LockHold, c.Duration)
	case c.Added:
		cost.Charge = c.CPU
	}
	return cost
}

func (p *plane) Withdrawn(name model.Name, next *model.Resolved) *model.Resolved {
	if !p.features.CheapDeletes {
		return nil
	}
	left, outcome := p.options.Withdraw(p.rules.Get(name), next)
	if outcome == rules.MustRewrite || left == p.rules.Get(name) {
		return nil
	}
	return left.Current
}

func (p *plane) Apply(ctx context.Context, change dataplane.Change) (dataplane.Applied, error) {
	node := &change.Plan.Node
	p.options.Policy = node.Policy
	if p.rules == nil {
		p.rules = rules.New(p.options, node.NodePorts)
		if slices.ContainsFunc(p.dispatchInKernel(), rules.IsIPVSModes) {
			p.writer.FilterLast()
		}
	} else if !change.Withdrawal {
		p.rules.Configure(p.options, node.NodePorts)
	}
	for name := range change.Services {
		current := p.rules.Get(name)
		next := rules.Even(change.Plan.Service(name))
		if change.Withdrawal {
			next = current.Narrowed(next.Current)
		}
		if next != current {
			p.rules.Set(name, next)
		}
	}
	p.createSets(ctx)
	changed := p.rules.Flush(change.Plan, change.Frontends)
	inNAT := func(chain iptrestore.Chain) bool { return chain.Table == rules.NAT }
	if p.locks && p.started && !p.unsure && slices.ContainsFunc(changed, inNAT) {
		changed = append(changed, p.rules.ShiftTurns(change.Services)...)
	}
	err := p.write(ctx, changed, p.rules.Chain)
	size := map[string]int{rules.NAT: p.writer.RuleCount(rules.NAT), rules.Filter: p.writer.RuleCount(rules.Filter)}
	return dataplane.Applied{Rules: view{p.rules.Snapshot(), node}, Size: size}, err
}

// createSets comes before a write, whose rules may name new ipsets. If that fails, so
// does the write, as a fault of the node's, and its retry comes here again.
func (p *plane) createSets(ctx context.Context) {
	if !p.options.ClientSets {
		return
	}
	// A set can be destroyed only once no rule uses it, and so only after a flush.
	if err := p.sets.Update(p.rules.ChangedSets(), p.unsure); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot create the ipsets for ClientIP affinity")
	}
	p.sets.Tend(ctx)
	if service, refused := p.rules.FirstWithoutSets(); refused {
		p.outOfSets.Do(func() {
			klog.FromContext(ctx).Error(nil, "Too many ipsets: ClientIP affinity of further Services holds only "+
				"about 100 clients of each endpoint", "firstService", service.String())
		})
	}
}

// write gives the writer the chains that have changed, and has it write them.
func (p *plane) write(
	ctx context.Context, changed []iptrestore.Chain, rulesOf func(iptrestore.Chain) ([]string, bool),
) error {
	for _, chain := range changed {
		if texts, wanted := rulesOf(chain); !wanted {
			p.writer.Delete(chain)
		} else if err := p.writer.Set(chain, texts); err != nil {
			klog.FromContext(ctx).Error(err, "Keeping a chain as it is")
		}
	}
	err := p.writer.Apply(ctx)
	p.started, p.unsure = true, err != nil
	return p.explain(err)
}

// Try writes to a chain that no packet enters.
func (p *plane) Try(ctx context.Context, node plan.Node, services []*model.Resolved) error {
	chains := map[iptrestore.Chain][]string{}
	if len(services) == 0 {
		chains[iptrestore.Chain{Table: rules.NAT}] = []string{"-p tcp -j DNAT --to-destination :1"}
		chains[iptrestore.Chain{Table: rules.Filter}] = []string{"-p tcp -j REJECT --reject-with tcp-reset"}
	}
	p.options.Policy = node.Policy
	for _, service := range services {
		for chain, texts := range p.options.Standalone(rules.Even(service)) {
			if !slices.Equal(chains[chain], texts) { // Services share the chains of draws.
				chains[chain] = append(chains[chain], texts...)
			}
		}
	}
	return p.explain(p.writer.Try(ctx, chains))
}

func (p *plane) Collect(ctx context.Context) error { return p.explain(p.writer.Collect(ctx)) }

// GarbageAt has none before the first Apply, when no chain is wanted yet.
func (p *plane) GarbageAt() (time.Time, bool) {
	at, garbage := p.writer.GarbageAt()
	return at, garbage && p.started
}

// explain adds the cause to an error of iptables, and the Service whose rule it names.
func (p *plane) explain(err error) error {
	failure, ok := errors.AsType[*iptrestore.Error](err)
	if !ok {
		return err
	}
	explained := &dataplane.Error{Err: err, Cause: dataplane.Cause(failure.Cause)}
	if owner := p.owner(failure.Chain); owner != nil {
		explained.Service = owner.Service
	}
	return explained
}

func (p *plane) owner(chain string) *rules.Owner {
	if p.rules == nil {
		return nil
	}
	return p.rules.Owner(chain)
}

func (p *plane) Check(ctx context.Context, compare bool) (dataplane.Findings, error) {
	if compare && !p.comparing {
		p.writer.RequestCompare()
	}
	if p.sets != nil {
		p.sets.Tend(ctx)
	}
	watched, err := p.writer.Watch(ctx)
	p.comparing = watched.Comparing
	found := dataplane.Findings{
		Possible: watched.Possible, Likely: watched.Likely, Comparing: watched.Comparing, Cost: watched.ReadCost,
	}
	if len(watched.Drift) == 0 {
		return found, err
	}
	p.unsure = true
	found.Drift = []string{iptrestore.Summarize(watched.Drift, func(chain iptrestore.Chain) string {
		if owner := p.owner(chain.Name); owner != nil {
			return "a chain of Service " + owner.Service.String()
		}
		return ""
	})}
	if slices.ContainsFunc(p.dispatchInKernel(), rules.IsUpstreams) {
		found.Drift = append(found.Drift, dataplane.RewrittenByKubeProxy)
	}
	return found, err
}
