// Package iptables is the default data plane. It renders a plan with package
// rules, and writes it through pkg/iptrestore.
package iptables

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/extensions"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// maxRest keeps one huge write, such as the first, from delaying the next for long.
const maxRest = 3 * time.Second

// Driver opens planes on one backend.
type Driver struct {
	backend iptrestore.Backend
	lock    *iptrestore.Lock
	// lockBudget is for both families together, which so leave the lock free most of the time.
	lockBudget *budget.Budget
}

// New returns the Driver of a backend. Without one it can only Preview.
func New(backend iptrestore.Backend) *Driver {
	return &Driver{backend, iptrestore.NewLock(iptrestore.LockPath()), &budget.Budget{Share: 0.42, MaxRest: maxRest}}
}

// Name implements dataplane.Driver.
func (*Driver) Name() string { return "iptables" }

// Backend implements dataplane.Driver.
func (d *Driver) Backend() string { return string(d.backend) }

// options returns those for a kernel that has every feature. The rules name no ipset
// or nfacct object, so that a preview can be loaded as it is.
func (d *Driver) options(policy plan.Policy) rules.Options {
	// On legacy a deletion is no quicker than a rewrite.
	return rules.Options{Policy: policy, CatchAll: d.backend != iptrestore.Legacy}
}

// open returns a plane that has no writer yet.
func (d *Driver) open(ctx context.Context, policy plan.Policy) (*plane, *iptrestore.Kernel, error) {
	kernel, err := iptrestore.Open(ctx, d.backend, policy.Family)
	if err != nil {
		return nil, nil, err
	}
	p := &plane{options: d.options(policy), locks: d.backend == iptrestore.Legacy}
	p.options.Liberal = conntrackIsLiberal()
	p.options.Lacks, p.features.Degraded, err = extensions.Probe(ctx, kernel)
	p.features.CheapDeletes, p.features.Writes = p.options.CatchAll, d.lockBudget
	if !p.locks {
		p.features.Writes = &budget.Budget{Share: 0.28, MaxRest: maxRest} // of a core
	}
	return p, kernel, err
}

// Open implements dataplane.Driver.
func (d *Driver) Open(ctx context.Context, policy plan.Policy) (dataplane.Plane, error) {
	p, kernel, err := d.open(ctx, policy)
	if err != nil {
		return nil, err
	}
	o := &p.options
	hasMangle, err := extensions.Has(ctx, kernel, rules.Mangle) // It would hold only an empty canary chain.
	if err != nil {
		return nil, err
	}
	o.Accounting, err = extensions.StartAccounting(ctx, kernel)
	if err != nil {
		return nil, err
	}
	o.Lacks.Mangle, o.ClientSets, p.features.Accounting = !hasMangle, !o.Lacks.IPSet, o.Accounting
	p.sets = ipset.NewKeeper(o.Family, rules.ClientSetPrefix(o.Family))
	p.writer, err = iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: rules.Owned(*o), Jumps: rules.Jumps(*o), Lock: d.lock,
	})
	if err != nil {
		return nil, err
	}
	logger := klog.FromContext(ctx)
	logger.Info("Using iptables", "backend", d.backend, "version", kernel.Version())
	for _, lack := range p.features.Degraded {
		logger.Error(nil, "The kernel lacks an iptables extension", "extension", lack.Feature,
			"consequence", lack.Consequence)
	}
	return p, nil
}

func conntrackIsLiberal() bool {
	liberal, err := sysctl.Host.Get(sysctl.TCPBeLiberal)
	return err == nil && liberal != 0
}

// Preview implements dataplane.Driver.
func (d *Driver) Preview(p *plan.Plan) dataplane.Preview { return d.preview(p) }

func (d *Driver) preview(p *plan.Plan) view {
	set := rules.New(d.options(p.Node.Policy), p.Node.NodePorts)
	for name, r := range p.Services() {
		set.Set(name, rules.Even(r))
	}
	set.Flush(p, nil)
	return view{set.Snapshot(), &p.Node}
}
