package nftables

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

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
	findings <-chan struct{}
	release  func()
	table    kernel.Table
	layout   *layout.Layout
	mirror   *mirror
	features dataplane.Features

	// plan is what is wanted, and written its snapshot at the last commit.
	plan, written *plan.Plan
	staged        staged
	adopted       *adoption // until the first commit

	pace    pace
	backoff wait.Backoff
	// released says when a frontend last stopped using a chain or a set.
	released map[string]time.Time
	// drift is for the next Check to return.
	drift       []string
	quarantined quarantine.Records
}

func newPlane(config dataplane.Config, s session, table kernel.Table, reader *kernel.Reader, release func()) *plane {
	l := layout.New(table.Family)
	localnet, _ := sysctl.Host.Get(sysctl.RouteLocalnet) // One that cannot be read was not set by a proxy.
	l.RouteLocalnet = localnet != 0
	return &plane{
		Config: config, session: s, release: release, table: table, layout: l, mirror: newMirror(l, reader),
		plan: plan.New(plan.Node{Policy: config.Policy}), staged: newStaged(), backoff: newBackoff(),
		findings: s.Watch(table), released: map[string]time.Time{}, quarantined: quarantine.Records{},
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
		unfinished: p.staged.open || p.staged.repairing, auditing: p.mirror.auditing(), trialAt: trialAt,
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
	case audit:
		return p.audit(ctx)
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

// Check reads nothing: the kernel reports each change to the table.
func (p *plane) Check(_ context.Context, suspicious bool) ([]string, error) {
	p.listen()
	if p.pace.eventsLost && !p.mirror.auditing() {
		p.pace.eventsLost, p.pace.glancing = false, true
		p.mirror.startGlance()
	}
	drift := p.drift
	p.drift, p.pace.auditWanted = nil, p.pace.auditWanted || suspicious
	// A write may have made the repair already, but the caller now waits for a Commit.
	p.staged.open = p.staged.open || len(drift) > 0
	return drift, nil
}

// kubeProxysChain is one that kube-proxy always has, and this plane never.
const kubeProxysChain = "firewall-check"

// listen takes in the changes of other programs.
func (p *plane) listen() {
	events := p.session.Events(p.table)
	// Anyone may make clients pick again. To delete their map takes deleting rules too.
	maps.DeleteFunc(events.Sets, func(name string, _ bool) bool {
		set := p.layout.Set(name)
		return set != nil && set.Role == layout.Affinity && len(events.Chains) == 0
	})
	p.mirror.note(events)
	if events.Lost {
		p.pace.auditWanted, p.pace.eventsLost = true, true
	}
	if !events.Any() || p.written == nil {
		return
	}
	p.drift, p.staged.repairing = append(p.drift, describe(events)), true
	if _, known := p.mirror.chains[kubeProxysChain]; events.Chains[kubeProxysChain] && !known {
		p.drift = append(p.drift, dataplane.RewrittenByKubeProxy)
	}
}

// describe says in one phrase what another program has done.
func describe(events kernel.Events) string {
	const table = "the nftables table " + layout.Table
	if events.Deleted {
		return table + " was deleted"
	}
	var objects []string
	for kind, names := range map[string]map[string]bool{"chain": events.Chains, "set": events.Sets} {
		if sorted := slices.Sorted(maps.Keys(names)); len(sorted) == 1 {
			objects = append(objects, fmt.Sprintf("the %s %q", kind, sorted[0]))
		} else if len(sorted) > 1 {
			objects = append(objects, fmt.Sprint(len(sorted), " ", kind, "s"))
		}
	}
	if slices.Sort(objects); len(objects) == 0 {
		return table + " was changed"
	}
	return table + " was changed in " + strings.Join(objects, " and ")
}

// audit compares the next slice of the table. It is for when events were lost,
// or a packet has got past the rules.
func (p *plane) audit(ctx context.Context) dataplane.Result {
	start := time.Now()
	if !p.mirror.auditing() {
		p.pace.auditWanted, p.pace.glancing, p.pace.auditCost = false, false, 0
		p.mirror.startAudit()
	}
	if p.mirror.audit(auditSlice) != nil {
		p.pace.auditWanted, p.mirror.relist = true, true // The write will meet the cause, if it lasts.
	}
	result := p.write(ctx)
	if !p.pace.glancing {
		p.pace.auditCost += time.Since(start)
		p.pace.auditAt = time.Now().Add(max(time.Second, auditRestFactor*p.pace.auditCost))
	}
	return result
}
