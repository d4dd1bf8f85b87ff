package takeover

import (
	"context"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// firewallIn returns the backend that has the mode's part in the firewall, or "".
func (t *Takeover) firewallIn(ctx context.Context) iptrestore.Backend {
	if t.config.FirewallBackend == nil {
		return iptrestore.Backend(t.config.Backend)
	}
	backend, _ := t.config.FirewallBackend(ctx) // The firewall reports that, and has no rules then.
	return backend
}

// retireFirewalls removes what another mode, or this one on another backend, has
// in the firewall besides Service rules.
func (t *Takeover) retireFirewalls(ctx context.Context, policy plan.Policy) error {
	inUse := t.firewallIn(ctx)
	return inEachBackend(ctx, policy.Family, func(kernel *iptrestore.Kernel) error {
		names, err := kernel.Chains(ctx, rules.Filter)
		switch {
		case err != nil || !slices.Contains(names, forward):
			return err
		case kernel.Backend() != inUse:
			return retireChains(ctx, kernel, chainSet{Owned: rules.FirewallOwned(), Jumps: serviceChains().Jumps})
		}
		return deleteOtherJumps(ctx, kernel, policy)
	})
}

// deleteOtherJumps removes the jumps that only other modes have.
func deleteOtherJumps(ctx context.Context, kernel *iptrestore.Kernel, policy plan.Policy) error {
	own := rules.Jumps(rules.Options{Policy: policy})
	present, err := kernel.Rules(ctx, rules.Filter, "INPUT", "FORWARD", "OUTPUT")
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(append(rules.Jumps(rules.Options{}), rules.AcceptJump), func(j iptrestore.Jump) bool {
		return slices.Contains(own, j) || j.From.Table != rules.Filter || !slices.Contains(present[j.From.Name], j.Rule)
	})
	if len(others) == 0 {
		return nil
	}
	return kernel.DeleteJumps(others...)
}
