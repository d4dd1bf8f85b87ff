package nftables

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/internal/wakeup"
)

// trialTable only ever exists inside a transaction that is undone.
const trialTable = "sluice-trial"

func (p *plane) Apply(ctx context.Context, change dataplane.Change) (dataplane.Applied, error) {
	defer p.charge(time.Now())
	if err := p.refresh(); err != nil {
		return dataplane.Applied{}, err
	}
	d := p.delta(change)
	if err := p.send(ctx, d, change); err != nil {
		// Report a flush that has made the write fail, before the retry repairs it unseen.
		if p.written != nil && !p.unsure && p.drift.look() == nil && len(p.drift.findings) > 0 {
			wakeup.Send(p.ready)
		}
		d.failed(p.mirror)
		p.unsure = true
		return dataplane.Applied{}, err
	}
	d.succeeded(p.mirror)
	p.garbage.add(d.released, p.written == nil || p.unsure)
	p.written, p.unsure = change.Plan, false
	return dataplane.Applied{
		Rules: layout.View{Layout: p.layout, Plan: p.written}, Size: map[string]int{layout.Table: p.mirror.size()},
	}, nil
}

// refresh reads what is stale.
func (p *plane) refresh() error {
	if p.written == nil {
		return p.drift.readAtStart()
	}
	return p.mirror.refresh()
}

// delta works out what to write.
func (p *plane) delta(change dataplane.Change) *delta {
	var affected map[plan.Frontend]bool
	if p.written != nil {
		affected = layout.Affected(slices.Collect(maps.Keys(change.Frontends)), p.written, change.Plan)
		if !reflect.DeepEqual(p.written.Node, change.Plan.Node) {
			affected[plan.Frontend{}] = true
		}
	}
	d := newDelta(p.mirror, p.table, p.mirror.misshapen)
	d.compare(p.written, change.Plan, affected)
	if d.clash {
		d = newDelta(p.mirror, p.table, true)
		d.compare(p.written, change.Plan, affected)
	}
	d.strands = d.strands || p.unsure
	return d
}

func (p *plane) send(ctx context.Context, d *delta, next dataplane.Change) error {
	change, finish := kernel.NewBatch(p.table), kernel.NewBatch(p.table)
	if d.anew {
		// An earlier proxy's table still serves, and must not go before the new one is whole.
		change, d.prepare = d.prepare, change
		change.Atomic = p.written == nil
	} else if p.written != nil && !d.reroutes() {
		// Only frontends that were not served lead to the new chains, so a packet that finds
		// those empty loses nothing. One transaction has the kernel check the table once.
		change, d.prepare = d.prepare, change
	}
	d.fill(change, finish)
	if err := p.commit(d.prepare); err != nil {
		return err
	}
	if p.written == nil && !d.anew {
		p.inheritAffinity(ctx, next.Plan)
	}
	if err := p.commit(change); err != nil {
		return err
	}
	if d.reroutes() { // A time-out is part of a rule.
		p.shortenAffinity(ctx, next)
	}
	if d.strands && finish.Changes > 0 {
		kernel.AwaitPackets()
	}
	return p.commit(finish)
}

// Try asks about a table with just these Services. That has no base chains: each
// hook that is taken back drops what other programs have in NFQUEUE.
func (p *plane) Try(ctx context.Context, node plan.Node, services []*model.Resolved) error {
	alone := plan.New(node)
	for _, r := range services {
		alone.Set(r.Service.Name, r)
	}
	d := newDelta(newMirror(p.layout, nil), kernel.Table{Family: p.table.Family, Name: trialTable}, false)
	d.unhooked = true
	d.compare(nil, alone, nil)
	d.fill(d.prepare, d.prepare)
	whole, err := p.session.Try(d.prepare)
	if err != nil || whole || len(services) < 2 {
		return withCause(err)
	}
	// They did not fit into one transaction.
	half := len(services) / 2
	if err := p.Try(ctx, node, services[:half]); err != nil {
		return err
	}
	return p.Try(ctx, node, services[half:])
}
