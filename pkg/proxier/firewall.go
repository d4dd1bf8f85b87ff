package proxier

import (
	"context"
	"sync"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/planes"
	"github.com/sluice/sluice/internal/effects"
	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// firewallBackend returns a function that finds the backend for the mode's part in
// the iptables firewall, and then stays with it. It returns nil if the mode has no
// such part, or if the data plane writes it.
func (p *Proxier) firewallBackend() func(context.Context) (iptrestore.Backend, error) {
	if p.driver.Name() == planes.IPTables || !plan.BehaviorOf(p.settings.planner.Mode).UsesIPTables {
		return nil
	}
	var mu sync.Mutex
	backend := p.settings.Backend
	return func(ctx context.Context) (_ iptrestore.Backend, err error) {
		mu.Lock()
		defer mu.Unlock()
		if backend == "" {
			backend, _, err = host.DetectBackend(ctx)
		}
		return backend, err
	}
}

// addFirewalls gives each family its Firewall, unless firewallBackend is nil.
func (p *Proxier) addFirewalls() {
	backend := p.takeover.FirewallBackend()
	if backend == nil {
		return
	}
	open := planes.FirewallOpener(backend)
	for _, f := range p.families {
		f.firewall = effects.NewFirewall(func(ctx context.Context) (dataplane.Plane, error) {
			return open(ctx, p.settings.planner.Policy(f.name))
		}, p.settings.SyncPeriod)
	}
}
