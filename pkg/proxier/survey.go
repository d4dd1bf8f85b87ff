package proxier

import (
	"context"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/host"
	"github.com/sluice/sluice/pkg/iptrestore"
)

const surveyPeriod = 5 * time.Minute

// survey reports what is wrong around the proxy, and beyond its power to mend.
func (p *Proxier) survey(ctx context.Context) {
	ticker := time.NewTicker(surveyPeriod)
	defer ticker.Stop()
	p.reportLeftovers(ctx)
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.nodeNews:
		case <-ticker.C:
			p.reportLeftovers(ctx)
		}
		p.reportNode(ctx)
	}
}

func (p *Proxier) reportNode(ctx context.Context) {
	logger, c := klog.FromContext(ctx), p.cluster.Load()
	for _, f := range p.families {
		if f.stranded(c) {
			logger.Error(nil, "Cannot serve the Node's own IP family, so health checks fail", "family", f.name, "reason", f.state().unavailable)
		}
	}
	switch node := c.Node(); {
	case c.NodeMissing():
		logger.Error(nil, "No Node has this name, so /healthz fails, and Local traffic policies and topology hints may be wrong. "+
			"Set --hostname-override to the name that kubectl get nodes shows", "node", p.settings.NodeName)
	case node != nil && len(node.PodCIDRs) == 0 && p.settings.DetectLocalMode == "NodeCIDR":
		logger.Error(nil, "The Node has no pod CIDR yet, so traffic from pods cannot be told from other traffic", "node", p.settings.NodeName)
	}
}

func (p *Proxier) reportLeftovers(ctx context.Context) {
	logger := klog.FromContext(ctx)
	found, err := host.Leftovers(ctx, iptrestore.Backend(p.driver.Backend()))
	if err != nil {
		logger.V(2).Info("Could not look everywhere for leftover rules", "err", err)
	}
	known := *p.leftovers.Swap(&found)
	for _, l := range found {
		if !slices.Contains(known, l) {
			logger.Error(nil, "Found leftover Service rules, which still steer traffic and are not kept up to date", "where", l.Where, "remedy", l.Remedy)
		}
	}
}
