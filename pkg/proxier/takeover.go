package proxier

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/dataplane/takeover"
	"github.com/sluice/sluice/internal/dataplane/takeover/ipvs"
	"github.com/sluice/sluice/internal/effects"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

const (
	pollPeriod = 50 * time.Millisecond
	// firewallLimit bounds the wait for iptables, whose lock another program may keep.
	firewallLimit = 30 * time.Second
)

func (p *Proxier) newTakeover(firewall func(context.Context) (iptrestore.Backend, error)) *takeover.Takeover {
	s := p.settings
	return takeover.New(takeover.Config{
		Backend: p.driver.Backend(), Mode: s.planner.Mode, MetricsAddress: s.MetricsAddress, Wait: s.WaitForOtherProxy,
		Retire:          s.RetireLeftovers,
		FirewallBackend: firewall,
		Drain:           ipvs.Drain{Exclude: s.IPVSExcludeCIDRs, Limit: s.IPVSDrainLimit, Listed: p.listedEndpoints},
		OnRetired:       func(family ipfamily.Family) { p.family(family).effects.RescanFlows() },
	})
}

// addFirewalls gives each family its Firewall, and returns the function that finds their backend.
// It returns nil if the mode has no part in the iptables firewall, or if the data plane writes that.
func (p *Proxier) addFirewalls() func(context.Context) (iptrestore.Backend, error) {
	if p.driver.Name() == planes.IPTables || !plan.BehaviorOf(p.settings.planner.Mode).UsesIPTables {
		return nil
	}
	firewall := planes.NewFirewall(p.settings.Backend)
	for _, f := range p.families {
		f.firewall = effects.NewFirewall(func(ctx context.Context) (dataplane.Plane, error) {
			return firewall.Open(ctx, p.settings.planner.Policy(f.name))
		}, p.settings.SyncPeriod)
	}
	return firewall.Backend
}

// listedEndpoints returns all that the slices have for a port, ready or not.
func (p *Proxier) listedEndpoints(claim plan.Claim) []model.Description {
	v := p.settings.planner.Node(ipfamily.Of(claim.ClusterIP), nil, nil).Viewpoint
	all := p.cluster.Load().Entry(claim.Service.Name).Describe(claim.Port.ServicePort, v)
	return slices.DeleteFunc(all, func(d model.Description) bool { return d.Stale })
}

// leaveIPVS comes before the data plane reads the kernel, since it changes rules.
// Like any change, it waits for the first complete lists.
func (f *family) leaveIPVS(ctx context.Context) {
	p := f.proxier
	complete := func(context.Context) (bool, error) { return p.cluster.Load().Complete(), nil }
	if !ipvs.Present() || wait.PollUntilContextCancel(ctx, pollPeriod, true, complete) != nil {
		return
	}
	c := p.cluster.Load()
	if f.firewall != nil {
		f.writeFirewallFirst(ctx, c)
	}
	p.takeover.Prepare(ctx, p.settings.planner.Node(f.name, c.lastNode, nil).Policy)
}

// writeFirewallFirst lets the Services through FORWARD before the data plane translates
// them. IPVS, which serves them until then, sends no first packet that way.
func (f *family) writeFirewallFirst(ctx context.Context, c *cluster) {
	f.firewall.Replace(f.proxier.settings.planner.Plan(c.Snapshot, f.name, nil).Snapshot())
	tried := func(context.Context) (bool, error) { return f.firewall.Tried(), nil }
	_ = wait.PollUntilContextTimeout(ctx, pollPeriod, firewallLimit, true, tried) // It goes on by itself.
}

// Cleanup removes this proxy's and kube-proxy's Service rules, of every mode and
// in both families. Given a backend, it removes only that one's iptables rules.
// KUBE-FIREWALL stays: it is the kubelet's too, and route_localnet still needs
// its guard. So do IPVS's virtual services in exclude, as with Config.IPVSExcludeCIDRs.
func Cleanup(ctx context.Context, backend iptrestore.Backend, exclude ...netip.Prefix) error {
	return takeover.Cleanup(ctx, backend, exclude)
}
