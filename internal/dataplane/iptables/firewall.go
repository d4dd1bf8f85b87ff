package iptables

import (
	"context"
	"errors"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// firewall is a plane with only a mode's part in the node's iptables firewall, for
// a node on which another data plane serves the Services: an accept in one table
// does not undo a drop in another. Its rules do not depend on endpoints.
type firewall struct {
	*plane
	chains rules.Firewall
}

// OpenFirewall is Open for that part alone.
func (d *Driver) OpenFirewall(ctx context.Context, policy plan.Policy) (dataplane.Plane, error) {
	p, kernel, err := d.open(ctx, policy)
	if err != nil {
		return nil, err
	}
	p.writer, err = iptrestore.NewWriter(kernel, iptrestore.Config{
		Owned: rules.FirewallOwned(), Jumps: rules.FirewallJumps(p.options), Lock: d.lock,
	})
	return firewall{p, rules.NewFirewall(p.options)}, err
}

func (f firewall) Apply(ctx context.Context, change dataplane.Change) (dataplane.Applied, error) {
	return dataplane.Applied{}, f.write(ctx, f.chains.Follow(change.Plan, change.Frontends), f.chains.Chain)
}

func (firewall) Read(context.Context) (dataplane.Adopted, error) { return dataplane.Adopted{}, nil }

func (firewall) Withdrawn(model.Name, *model.Resolved) *model.Resolved { return nil }

// Try blames no Service: all have the same kinds of rules here.
func (firewall) Try(context.Context, plan.Node, []*model.Resolved) error {
	return errors.ErrUnsupported
}
