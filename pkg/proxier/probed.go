package proxier

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// apiService is probed by default, so its absence, as with manifests, is nobody's mistake.
	apiService       = "default/kubernetes"
	unprobeablePause = 2 * time.Second
)

// healthChanged has the Services that may use an endpoint resolved again.
func (p *Proxier) healthChanged(target liveness.Target) {
	names := slices.Collect(maps.Keys(p.settings.probed))
	if !target.Scheduled {
		names = p.cluster.Load().ServicesAt(target.Addr)
	}
	p.family(ipfamily.Of(target.Addr)).queue.requeue(names)
}

func (f *family) startProbes(adopted dataplane.Adopted) {
	f.proxier.applying.Lock()
	defer f.proxier.applying.Unlock()
	f.adopted = &adopted
	if c := f.proxier.cluster.Load(); c.Complete() {
		f.followProbes(c, nil)
	}
}

// followProbes keeps the probes in line with the objects. At the start, an
// endpoint that the adopted rules left out stays out until it answers: an earlier
// proxy may have found it dead.
func (f *family) followProbes(c *cluster, changes []model.Change) {
	p := f.proxier
	concerned := func(change model.Change) bool { return p.settings.probed[change.Service] }
	if f.adopted == nil && (!f.probing || !slices.ContainsFunc(changes, concerned)) {
		return
	}
	viewpoint := p.settings.planner.Node(f.name, c.lastNode, nil).Viewpoint
	for name := range p.settings.probed {
		entry := c.Entry(name)
		var used, leftOut []netip.AddrPort
		for port, endpoints := range cmp.Or(f.adopted, &dataplane.Adopted{}).Of(entry.Resolve(viewpoint, nil)) {
			if port.Protocol == model.TCP {
				used = model.Union(used, endpoints)
			}
		}
		targets := entry.ProbeTargets(viewpoint)
		if len(used) > 0 {
			leftOut = slices.DeleteFunc(slices.Clone(targets), func(e netip.AddrPort) bool {
				return model.Contains(used, e)
			})
		}
		p.probes.Watch(probe.Service{Name: name, Family: f.name}, targets, leftOut)
	}
	f.adopted, f.probing = nil, true
}

// unprobeable returns the entries of ProbeServices that match no Service with a TCP port.
func (p *Proxier) unprobeable(c *cluster) (entries []string) {
	if !c.Complete() {
		return nil
	}
	isTCP := func(port model.ServicePort) bool { return port.Protocol == model.TCP }
	for _, entry := range p.settings.ProbeServices {
		s := c.Entry(model.ParseName(entry)).Service
		if entry != apiService && (s == nil || !slices.ContainsFunc(s.Ports, isTCP)) {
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
				klog.FromContext(ctx).Error(nil,
					"No Service to probe: none of this name is proxied and has a TCP port. Check --probe-services",
					"service", entry)
			}
		}
		known = entries
	}, unprobeablePause)
}
