package proxier

import (
	"context"
	"time"

	"k8s.io/klog/v2"
)

// survey reports what is wrong with the Node, which the proxy cannot mend.
func (p *Proxier) survey(ctx context.Context) {
	ticker := time.NewTicker(5 * time.Minute)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.nodeNews:
		case <-ticker.C:
		}
		p.reportNode(ctx)
	}
}

func (p *Proxier) reportNode(ctx context.Context) {
	logger, c := klog.FromContext(ctx), p.cluster.Load()
	for _, f := range p.families {
		if f.stranded(c) {
			logger.Error(nil, "Cannot serve the Node's own IP family, so health checks fail", "family", f.name,
				"reason", f.state().unavailable)
		}
	}
	switch node := c.Node(); {
	case c.NodeMissing():
		logger.Error(nil,
			"No Node has this name, so /healthz fails, and Local traffic policies and topology hints may be wrong. "+
				"Set --hostname-override to the name that kubectl get nodes shows", "node", p.settings.NodeName)
	case node != nil && len(node.PodCIDRs) == 0 && p.settings.DetectLocalMode == "NodeCIDR":
		logger.Error(nil, "The Node has no pod CIDR yet, so traffic from pods cannot be told from other traffic",
			"node", p.settings.NodeName)
	}
}
