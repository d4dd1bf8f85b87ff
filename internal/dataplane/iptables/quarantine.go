package iptables

import (
	"context"
	"reflect"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/dataplane/quarantine"
	"github.com/sluice/sluice/internal/model"
)

// quarantine takes a Service back to its last good rules. If it has none, or those
// are what failed, it tries simpler ones: a Service that works without affinity
// or refuses at once is better than one whose clients time out.
func (p *plane) quarantine(ctx context.Context, name model.Name, cause error) {
	good, rejected, untested := p.staged.services[name].good, p.rules.Get(name).Current, false
	if p.search.waiting[name] {
		good, rejected = p.rules.Get(name), p.Queue.Current(name)
	}
	delete(p.search.waiting, name)
	delete(p.search.blocking, name)
	if p.staged.open = true; rejected == nil { // It was deleted meanwhile.
		return
	}
	logger, q := klog.FromContext(ctx).WithValues("service", name.String()), p.quarantined[name]
	switch {
	case q == nil:
		q = quarantine.New(rejected.Service.UID)
		p.quarantined[name] = q
		logger.Error(cause, "The kernel rejects a Service's rules; it is in quarantine and keeps its last good ones")
		if inKernel, adopted := p.lastGood(name, rejected); adopted {
			good, untested = inKernel, true
		}
	case !p.search.passed[name]:
		good = rules.Version{}
		logger.Error(cause, "The kernel also rejects a Service's last good rules; trying simpler ones")
	}
	if !sameService(good.Current, rejected) {
		good, untested = rules.Even(rejected.Simplified()), true
	}
	q.Postpone(cause)
	p.revert(name, good, rejected, untested)
}

// lastGood returns what was last committed of a Service. Before the first commit
// that is the adopted endpoints, in rules that the kernel may not have seen.
func (p *plane) lastGood(name model.Name, rejected *model.Resolved) (good rules.Version, adopted bool) {
	if p.adopted != nil {
		if served := p.adopted.Served(rejected); served != nil {
			return rules.Even(served), true
		}
	}
	return p.staged.services[name].good, false
}

// dueForRetry returns the quarantined Services whose time has come.
func (p *plane) dueForRetry(now time.Time) group {
	g := group{retry: true}
	for name, q := range p.quarantined {
		if !q.RetryAt.After(now) {
			g.names = append(g.names, name)
		}
	}
	return g
}

// followWithoutAffinity gives a Service that has to do without its affinity its
// new endpoints, if the kernel takes them. A rollout would otherwise leave it none.
func (p *plane) followWithoutAffinity(ctx context.Context, name model.Name) {
	current, wanted := p.rules.Get(name).Current, p.Queue.Current(name)
	if wanted == nil || wanted.Service.AffinitySeconds == 0 || current != nil && current.Service.AffinitySeconds != 0 {
		return
	}
	simple := rules.Even(wanted.Simplified())
	if simple.Current != nil && !reflect.DeepEqual(simple.Current, current) && p.writer.Try(ctx, p.options.Standalone(simple)) == nil {
		p.stage(name, simple, true)
	}
}
