package proxier

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/model"
)

const (
	// apiService is probed by default, so its absence, as with manifests, is nobody's mistake.
	apiService       = "default/kubernetes"
	unprobeablePause = 2 * time.Second
)

// unprobeable returns the entries of ProbeServices that match no Service with a TCP port.
func (p *Proxier) unprobeable(c *cluster) (entries []string) {
	if !c.Complete() {
		return nil
	}
	isTCP := func(port model.ServicePort) bool { return port.Protocol == model.TCP }
	for _, entry := range p.settings.ProbeServices {
		if s := c.Entry(model.ParseName(entry)).Service; entry != apiService && (s == nil || !slices.ContainsFunc(s.Ports, isTCP)) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// reportUnprobeable warns once each time that an entry comes to match nothing.
func (p *Proxier) reportUnprobeable(ctx context.Context) {
	if !slices.ContainsFunc(p.settings.ProbeServices, func(entry string) bool { return entry != apiService }) {
		return
	}
	var known []string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		entries := p.unprobeable(p.cluster.Load())
		for _, entry := range entries {
			if !slices.Contains(known, entry) {
				klog.FromContext(ctx).Error(nil, "No Service to probe: none of this name is proxied and has a TCP port. Check --probe-services", "service", entry)
			}
		}
		known = entries
	}, unprobeablePause)
}
