package iptables

import (
	"context"

	"k8s.io/klog/v2"
)

// createSets comes before a write, whose rules may name new ipsets. If that fails, so
// does the write, as a fault of the node's, and its retry comes here again.
func (p *plane) createSets(ctx context.Context) {
	if !p.options.ClientSets {
		return
	}
	// A set can be destroyed only once no rule uses it, and so only after a flush.
	doubt := p.staged.repairing || p.staged.failed
	if err := p.sets.Update(p.rules.ChangedSets(), doubt); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot create the ipsets for ClientIP affinity")
	}
	p.sets.Tend(ctx)
}
