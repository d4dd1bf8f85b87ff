// Package iptables is the default data plane. It renders a plan with package
// rules, and keeps the kernel in line with it through pkg/iptrestore. What is
// particular to iptables is here: withdrawing endpoints by deleting rules, pacing
// writes by their cost, and finding a Service that the kernel rejects.
package iptables

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/extensions"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/host/ipset"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
	"github.com/sluice/sluice/pkg/report"
)

// Driver opens planes on one backend.
type Driver struct {
	backend iptrestore.Backend
	lock    *iptrestore.Lock // shared, so that both families together leave it free half of the time
}

// New returns the Driver of a backend. Without one it can only Preview.
func New(backend iptrestore.Backend) *Driver {
	return &Driver{backend, iptrestore.NewLock(iptrestore.LockPath())}
}

// Name implements dataplane.Driver.
func (*Driver) Name() string { return "iptables" }

// Backend implements dataplane.Driver.
func (d *Driver) Backend() string { return string(d.backend) }

// options returns those for a kernel that has every feature. The rules name no ipset
// or nfacct object, so that a preview can be loaded as it is.
func (d *Driver) options(policy plan.Policy) rules.Options {
	// On legacy a deletion is no quicker than a rewrite.
	return rules.Options{Policy: policy, Spare: d.backend != iptrestore.Legacy}
}

// Open implements dataplane.Driver.
func (d *Driver) Open(ctx context.Context, config dataplane.Config) (dataplane.Plane, error) {
	kernel, err := iptrestore.Open(ctx, d.backend, config.Policy.Family)
	if err != nil {
		return nil, err
	}
	p := &plane{
		Config: config, options: d.options(config.Policy), staged: newStaged(), search: newSearch(),
		quarantined: quarantine.Records{},
	}
	o := &p.options
	if o.Lacks, p.features.Degraded, err = extensions.Probe(ctx, kernel); err != nil {
		return nil, err
	}
	hasMangle, err := extensions.Has(ctx, kernel, rules.Mangle) // It would hold only an empty canary chain.
	if err != nil {
		return nil, err
	}
	if o.Accounting, err = extensions.StartAccounting(ctx, kernel); err != nil {
		return nil, err
	}
	o.Lacks.Mangle, o.ClientSets = !hasMangle, !o.Lacks.IPSet
	p.sets = ipset.NewKeeper(o.Family, rules.ClientSetPrefix(o.Family))
	o.Liberal = conntrackIsLiberal()
	p.features.Accounting, p.pace.cheapDeletes = o.Accounting, o.Spare
	p.writer, err = iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: rules.Owned(*o), Jumps: rules.Jumps(*o), Lock: d.lock, ComparePeriod: config.SyncPeriod, Background: true,
		Pending: func() bool { return !config.Queue.Backlog().Empty() },
		OnBusy: func(holder iptrestore.Holder, waited, next time.Duration) {
			config.OnLock(&report.Lock{WaitingSince: time.Now().Add(-waited), Holder: holder.String()}, next)
		},
	})
	if err != nil {
		return nil, err
	}
	logger := klog.FromContext(ctx)
	logger.Info("Using iptables", "backend", d.backend, "version", kernel.Version())
	for _, lack := range p.features.Degraded {
		logger.Error(nil, "The kernel lacks an iptables extension", "extension", lack.Feature, "consequence", lack.Consequence)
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
	set.Plan().SetNode(p.Node)
	for name, r := range p.Services() {
		set.Set(name, rules.Even(r))
	}
	set.Flush()
	return view{set.Snapshot(), &p.Node}
}
