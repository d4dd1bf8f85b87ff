package nftables

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// compareSlice is how long a comparison may read before changes get their turn.
const compareSlice = 2 * time.Millisecond

// plane is the dataplane.Plane for one family.
type plane struct {
	session  session
	ready    chan struct{}
	release  func()
	table    kernel.Table
	layout   *layout.Layout
	mirror   *mirror
	drift    drift
	garbage  garbage
	features dataplane.Features

	// written is the plan that was last applied, or nil.
	written *plan.Plan
	// fromKubeProxy says that frontends led to kube-proxy's chains at the last Read.
	fromKubeProxy bool
	// unsure says that the table may have anything, after drift or a failed write.
	unsure bool

	cost        dataplane.Cost // since Lock
	compareCost time.Duration  // of the current or last comparison
}

func newPlane(s session, table kernel.Table, reader, surveyReader *kernel.Reader, release func()) *plane {
	l := layout.New(table.Family)
	localnet, _ := sysctl.Host.Get(sysctl.RouteLocalnet) // One that cannot be read was not set by a proxy.
	l.RouteLocalnet = localnet != 0
	m, ready := newMirror(l, reader), make(chan struct{}, 1)
	return &plane{
		session: s, ready: ready, release: release, table: table, layout: l, mirror: m,
		drift:   drift{mirror: m, session: s, surveyReader: surveyReader, ready: ready},
		garbage: garbage{released: map[string]time.Time{}},
		// Even a short rest gathers a storm of changes into batches, and lets other programs commit.
		features: dataplane.Features{
			Writes: &budget.Budget{Share: 0.5, MaxRest: 20 * time.Millisecond}, CheapChanges: true,
			KeepsCount: layout.KeepsCount,
		},
	}
}

func (p *plane) Features() dataplane.Features { return p.features }

func (p *plane) Ready() <-chan struct{} { return p.ready }

func (p *plane) Close() {
	p.drift.abandon()
	_, _ = p.mirror.reader.Close(), p.drift.surveyReader.Close() // Nothing is left to do about it.
	p.release()
}

// Lock has nothing to wait for: the kernel takes one transaction at a time.
func (p *plane) Lock(context.Context, time.Duration) error {
	p.cost = dataplane.Cost{Written: map[string]int{}}
	return nil
}

func (p *plane) Unlock() dataplane.Cost { return p.cost }

// charge counts the time since start, if that went into any transaction.
func (p *plane) charge(start time.Time) {
	p.cost.Duration = time.Since(start)
	if p.cost.Transactions > 0 {
		p.cost.Charge = p.cost.Duration
	}
}

func (p *plane) commit(batch *kernel.Batch) error {
	transactions, err := p.session.Commit(batch)
	p.cost.Transactions += transactions
	p.cost.Written[layout.Table] += batch.Changes
	return withCause(err)
}

func withCause(err error) error {
	if kernel.ContentAtFault(err) {
		return &dataplane.Error{Err: err, Cause: dataplane.Rejected}
	}
	return err
}

// Withdrawn returns nil: any change of endpoints is as cheap as a deletion.
func (*plane) Withdrawn(model.Name, *model.Resolved) *model.Resolved { return nil }

func (p *plane) Check(_ context.Context, compare bool) (dataplane.Findings, error) {
	if p.written == nil {
		return dataplane.Findings{}, nil
	}
	d := &p.drift
	var err error
	if !compare || !d.comparing() {
		err = d.look()
	}
	if compare && err == nil && !p.mirror.relist && (d.wanted || d.comparing()) {
		if !d.comparing() {
			p.compareCost = 0
		}
		var cost time.Duration
		cost, err = d.compareNext(compareSlice)
		p.compareCost += cost
	} else if compare {
		p.compareCost = 0
	}
	found := dataplane.Findings{Drift: d.findings, Likely: d.wanted, Comparing: d.comparing(), Cost: p.compareCost}
	d.findings, p.unsure = nil, p.unsure || len(found.Drift) > 0
	return found, err
}
