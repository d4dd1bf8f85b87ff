package proxier

import (
	"context"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/ask/health"
	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/effects/conntrack"
	"github.com/sluice/sluice/internal/host/sysctl"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/nodeport"
)

// effects is all that follows one family's rules: held NodePorts, health-check
// ports and conntrack entries.
type effects struct {
	held        heldPorts
	healthPorts *health.Ports
	flows       *conntrack.Cleaner

	around       surroundings
	healthOwners map[uint16]model.Name
	vanished     map[rules.Frontend][]netip.AddrPort
	localnetSet  bool
}

func newEffects(ctx context.Context, f *family, holder *nodeport.Holder) *effects {
	p := f.proxier
	network := "tcp4"
	if f.ipv6 {
		network = "tcp6"
	}
	return &effects{
		held: heldPorts{holder: holder, frontends: map[rules.Frontend]bool{}},
		healthPorts: health.NewPorts(ctx, health.PortsConfig{
			Network:       network,
			ProxyHealthy:  func() bool { return p.Health().Healthy() },
			OnListenError: p.healthPortFailed,
		}),
		flows: conntrack.New(ctx, conntrack.Config{Family: f.name, OnPass: func(deleted int, took time.Duration, _ error) {
			p.metrics.ConntrackDeleted.WithLabelValues(f.label).Add(float64(deleted))
			p.metrics.ConntrackDuration.WithLabelValues(f.label).Observe(took.Seconds())
		}}),
		healthOwners: map[uint16]model.Name{},
		vanished:     map[rules.Frontend][]netip.AddrPort{},
	}
}

func (p *Proxier) healthPortFailed(service model.Name, port uint16, err error) {
	if recorder := p.settings.Recorder; recorder != nil {
		recorder.Eventf(&corev1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name}, nil,
			corev1.EventTypeWarning, "FailedToStartServiceHealthcheck", "Listen",
			"node %s failed to start the health check of %s on port %d: %v", p.settings.NodeName, service, port, err)
	}
}

// prepare takes the surroundings of the coming write.
func (e *effects) prepare(around surroundings) {
	e.around = around
	e.held.setAddresses(around.heldAddresses())
}

// afterWrite follows the commit of the frontends' rules. Ports that were paused
// listen again. After a repair or a failed write, every flow is looked at.
func (e *effects) afterWrite(ctx context.Context, frontends map[rules.Frontend]bool, winner func(rules.Frontend) (rules.Claim, bool), rescan bool) {
	e.enableLocalnet(ctx)
	e.healthPorts.SetAddresses(e.around.healthAddresses())
	e.flows.SetNodePortAddresses(e.around.nodePortList())
	var healthChecks []rules.Claim
	for f := range frontends {
		claim, served := winner(f)
		flow := conntrack.Frontend{Protocol: uint8(f.Protocol), Addr: f.Addr, Port: f.Port}
		switch {
		case f.HealthCheck:
			if owner, had := e.healthOwners[f.Port]; had && (!served || owner != claim.Service.Name) {
				delete(e.healthOwners, f.Port)
				e.healthPorts.Delete(owner)
			}
			if served {
				healthChecks = append(healthChecks, claim)
			}
		case served:
			e.flows.Set(flow, claim.Port.Serving)
		default:
			e.flows.Remove(flow, e.vanished[f])
		}
		e.held.afterWrite(f, served)
	}
	for _, claim := range healthChecks { // After all deletions: a Service may have changed its port.
		e.healthOwners[claim.Service.HealthCheckPort] = claim.Service.Name
		e.healthPorts.Set(claim.Service.Name, claim.Service.HealthCheckPort, claim.LocalReady)
	}
	e.held.resume()
	clear(e.vanished)
	if rescan {
		e.flows.Rescan()
	}
	e.flows.Commit()
}

// enableLocalnet waits for the first commit, which has the rule that guards it.
func (e *effects) enableLocalnet(ctx context.Context) {
	if e.localnetSet || !e.around.options.LocalhostNodePorts {
		return
	}
	e.localnetSet = true
	if err := sysctl.Host.Set(sysctl.RouteLocalnet, 1); err != nil {
		klog.FromContext(ctx).Error(err, "NodePorts will not work on localhost")
	}
}

// nodePortList returns each address on which NodePorts are served.
func (s surroundings) nodePortList() []netip.Addr {
	if !s.nodePorts.All {
		return s.nodePorts.Only
	}
	return slices.DeleteFunc(slices.Clone(s.addresses), func(a netip.Addr) bool { return a.IsLoopback() && !s.options.LocalhostNodePorts })
}

// heldAddresses has the wildcard only if loopback has rules too. Otherwise a
// listener would accept on localhost, where clients expect to be refused.
func (s surroundings) heldAddresses() []netip.Addr {
	if s.nodePorts.All && s.options.LocalhostNodePorts {
		return []netip.Addr{netip.IPv4Unspecified()}
	}
	return s.nodePortList()
}

func (s surroundings) healthAddresses() []netip.Addr {
	switch {
	case !s.nodePorts.All:
		return s.nodePorts.Only
	case s.options.Family == ipfamily.IPv6:
		return []netip.Addr{netip.IPv6Unspecified()}
	}
	return []netip.Addr{netip.IPv4Unspecified()}
}
