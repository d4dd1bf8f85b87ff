package nftables

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/plan"
)

// plane is the dataplane.Plane for one family.
type plane struct {
	dataplane.Config
	session  session
	findings chan struct{}
	release  func()
	table    kernel.Table
	layout   *layout.Layout
	mirror   *mirror
	drift    drift
	features dataplane.Features
	// affinityByHash says that the kernel forbids the rules for affinity.
	affinityByHash bool

	// plan is what is wanted, and written its snapshot at the last commit.
	plan, written *plan.Plan
	staged        staged
	adopted       *adoption // until the first commit

	pace    pace
	backoff wait.Backoff
	// released says when a frontend last stopped using a chain or a set.
	released    map[string]time.Time
	quarantined quarantine.Records
}

func newPlane(config dataplane.Config, s session, table kernel.Table, reader *kernel.Reader, release func()) *plane {
	l := layout.New(table.Family)
	localnet, _ := sysctl.Host.Get(sysctl.RouteLocalnet) // One that cannot be read was not set by a proxy.
	l.RouteLocalnet = localnet != 0
	m := newMirror(l, reader)
	return &plane{
		Config: config, session: s, release: release, table: table, layout: l, mirror: m,
		drift: drift{mirror: m, session: s},
		plan:  plan.New(plan.Node{Policy: config.Policy}), staged: newStaged(), backoff: newBackoff(),
		findings: make(chan struct{}, 1), released: map[string]time.Time{}, quarantined: quarantine.Records{},
	}
}

func (p *plane) Features() dataplane.Features { return p.features }

func (p *plane) Findings() <-chan struct{} { return p.findings }

func (p *plane) Close() {
	_ = p.mirror.reader.Close() // Nothing is left to do about it.
	p.release()
}

func (p *plane) situation() situation {
	_, trialAt := p.nextTrial()
	return situation{
		Backlog: p.Queue.Backlog(), started: p.written != nil || p.staged.open,
		unfinished: p.staged.open || p.staged.repairing, trialAt: trialAt,
		comparing: p.drift.comparing(), compareWanted: p.drift.wanted && !p.mirror.relist,
	}
}

func (p *plane) Due(now time.Time) (time.Time, bool) {
	next, at := p.pace.next(p.situation(), now)
	return at, next != rest
}

func (p *plane) Write(ctx context.Context) dataplane.Result {
	now := time.Now()
	next, at := p.pace.next(p.situation(), now)
	if at.After(now) {
		return dataplane.Result{}
	}
	switch next {
	case examine:
		if !p.examine() {
			break
		}
		fallthrough
	case change:
		p.take(ctx)
		return p.write(ctx)
	case compare:
		p.compareNext(ctx)
	case trial:
		p.tryNext(ctx)
	case collect:
		return p.collect(ctx)
	}
	return dataplane.Result{}
}

// examine reports whether a waiting change takes an endpoint out.
func (p *plane) examine() bool {
	return slices.ContainsFunc(p.Queue.Peek(), func(s dataplane.Service) bool {
		return plan.LosesEndpoints(p.plan.Service(s.Name), s.Resolved)
	})
}

func (p *plane) Check(_ context.Context, suspicious bool) ([]string, error) {
	if p.written == nil {
		return nil, nil
	}
	found, err := p.drift.check(suspicious)
	p.staged.repairing = p.staged.repairing || len(found) > 0
	return found, err
}

// announceFindings has Check called at once, if it has news.
func (p *plane) announceFindings() {
	if len(p.drift.findings) > 0 {
		select {
		case p.findings <- struct{}{}:
		default:
		}
	}
}

func (p *plane) compareNext(ctx context.Context) {
	more, cost, err := p.drift.compareNext(compareSlice)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot compare the rules with the kernel's")
		cost = max(cost, time.Second/compareRestFactor)
	}
	if p.pace.compareCost += cost; !more {
		p.pace.compared(time.Now(), len(p.drift.findings) > 0)
		p.announceFindings()
	}
}
