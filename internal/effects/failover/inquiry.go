package failover

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
)

const (
	// An inquiry without a verdict lasts at least this long, which spaces an endpoint's probes.
	shortestInquiry = sensor.HoldFor
	lookEvery       = 300 * time.Millisecond

	maxClients, watchedSiblings = 4, 8
)

// inquiry looks into the complaints about one endpoint.
type inquiry struct {
	*Monitor
	endpoint sensor.Endpoint
	opened   time.Time // by the first complaint
	refused  bool      // that was of a refusal or an ICMP error

	// Monitor.mu guards these two.
	clients []netip.Addr // have complained; the unspecified address stands for a scheduled probe
	renewed bool         // a later complaint has followed

	uses     []model.Use // all of the address's, in Services with failover
	own      []model.Use // those of the endpoint's port
	siblings []model.Member
	evidence evidence
}

// hear takes up one complaint. The sensor repeats it for a second.
func (m *Monitor) hear(ctx context.Context, c sensor.Complaint) {
	out := m.Health.Snapshot().Failed(uint8(c.Endpoint.Protocol), c.Endpoint.AddrPort).Cause != liveness.None
	if m.join(c) || !out && m.limit.Tokens() < 1 { // A flood ends here, before the kernel is asked anything.
		return
	}
	// An answer to a datagram takes as long as the server likes.
	refused, err := m.sensor.Refused(c)
	if err != nil || c.Endpoint.Protocol != model.TCP && !refused && time.Since(c.At) < sensor.Quiet {
		return
	}
	if out {
		if refused { // It is still in use, unless that is only until the next write.
			m.giveUp(m.usesOfAbsent(c.Endpoint, sensor.HoldFor))
		}
		return
	}
	i := &inquiry{Monitor: m, endpoint: c.Endpoint, opened: c.At, refused: refused, clients: []netip.Addr{c.Client}}
	if i.answered() || !m.limit.Allow() {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.inquiries[c.Endpoint] = i
	m.workers.Go(func() {
		budget.Sleep(ctx, i.run(ctx))
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.inquiries, c.Endpoint)
	})
}

// join adds a complaint to the inquiry about its endpoint, if there is one.
func (m *Monitor) join(c sensor.Complaint) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := m.inquiries[c.Endpoint]
	if i == nil {
		return false
	}
	if len(i.clients) < maxClients && !slices.Contains(i.clients, c.Client) {
		i.clients = append(i.clients, c.Client)
	}
	i.renewed = i.renewed || c.At.Sub(i.opened) > 900*time.Millisecond
	return true
}

// run reaches a verdict or gives up, and returns how long to ignore further complaints.
func (i *inquiry) run(ctx context.Context) (rest time.Duration) {
	if !i.findUses() {
		return 10 * time.Second // It is another program's, or has no sibling.
	}
	i.probeAll(ctx)
	if i.evidence.cause() == liveness.None {
		return time.Second
	}
	for e := &i.evidence; ctx.Err() == nil && !i.answered(); {
		i.lookAtEndpoint()
		waited := time.Since(i.opened)
		if waited < e.patience() {
			budget.Sleep(ctx, min(lookEvery, e.patience()-waited))
			continue
		}
		e.servedElsewhere = e.servedElsewhere || !e.convicts() && i.servedElsewhere()
		switch {
		case e.convicts():
			i.eject(ctx)
			return 0
		case waited > shortestInquiry:
			klog.FromContext(ctx).V(2).Info("An endpoint fails, but the fault may not be its own; it stays in use",
				"endpoint", i.endpoint.AddrPort, "service", i.own[0].Service.Name.String())
			if i.refused {
				i.giveUp(i.own)
			}
			return 0
		}
		budget.Sleep(ctx, lookEvery)
	}
	return time.Until(i.opened.Add(shortestInquiry))
}

// findUses reports whether the endpoint's clients have anywhere else to go.
func (i *inquiry) findUses() bool {
	objects, nodeName := i.Objects(), i.plan.Load().Node.Viewpoint.NodeName
	for _, name := range objects.ServicesAt(i.endpoint.Addr()) {
		if entry := objects.Entry(name); entry.Service != nil && !entry.Service.NoFailover {
			i.uses = append(i.uses, entry.Uses(i.endpoint.Addr(), nodeName)...)
		}
	}
	health := i.Health.Snapshot()
	for n, use := range i.uses {
		i.uses[n].Siblings = nil // An ejection keeps the uses.
		if endpointOf(use) != i.endpoint || len(use.Siblings) == 0 {
			continue
		}
		i.own, i.evidence.local = append(i.own, i.uses[n]), use.Local
		i.evidence.pinned = i.evidence.pinned || pins(i.plan.Load().Service(use.Service.Name), use.Port)
		for _, sibling := range use.Siblings {
			if health.Failed(uint8(i.endpoint.Protocol), sibling.Endpoint).Cause == liveness.None {
				i.siblings = append(i.siblings, sibling)
			}
		}
	}
	// Each node takes others, or all would probe the same few.
	rand.Shuffle(len(i.siblings), func(a, b int) { i.siblings[a], i.siblings[b] = i.siblings[b], i.siblings[a] })
	i.siblings = i.siblings[:min(len(i.siblings), watchedSiblings)]
	return len(i.own) > 0
}

// pins reports whether a client keeps going to one endpoint, as the socket of a UDP client does. r may be nil.
func pins(r *model.Resolved, port model.ServicePort) bool {
	return port.Protocol != model.TCP || r != nil && (r.Service.AffinitySeconds > 0 || r.Scheduler == model.SourceHash)
}

func endpointOf(use model.Use) sensor.Endpoint {
	return sensor.Endpoint{Protocol: use.Port.Protocol, AddrPort: use.Endpoint}
}
