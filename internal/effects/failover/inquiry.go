package failover

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/model/liveness"
	"github.com/sluice/sluice/pkg/report"
)

const (
	// Most complaints end with a first, short probe that is answered.
	firstTimeout, secondTimeout = 100 * time.Millisecond, 400 * time.Millisecond
	// An inquiry without a verdict lasts at least this long, which spaces an endpoint's probes.
	shortestInquiry = 1500 * time.Millisecond
	lookEvery       = 100 * time.Millisecond

	maxClients, probedSiblings, watchedSiblings, probedPorts = 8, 3, 16, 2
	// closedPort is one that hardly any pod listens on, so that an address that lives refuses it.
	closedPort = 1
)

// inquiry looks into the complaints about one endpoint.
type inquiry struct {
	*Monitor
	endpoint sensor.Endpoint
	opened   time.Time // by the first complaint
	refused  bool      // that was of a refusal or an ICMP error
	// clients have complained. The unspecified address stands for a scheduled probe. Monitor.mu guards it.
	clients []netip.Addr

	uses     []model.Use // all of the address's, in Services with failover
	own      []model.Use // those of the endpoint's port
	siblings []model.Member
	evidence evidence
}

// hear takes up one complaint. The sensor repeats it for a second.
func (m *Monitor) hear(ctx context.Context, c sensor.Complaint) {
	if m.join(c) {
		return
	}
	// An answer to a datagram takes as long as the server likes.
	refused, err := m.sensor.Refused(c)
	if err != nil || c.Endpoint.Protocol != model.TCP && !refused && time.Since(c.At) < sensor.Quiet {
		return
	}
	if out := m.Health.Snapshot().Failed(uint8(c.Endpoint.Protocol), c.Endpoint.AddrPort); out.Cause != liveness.None {
		if refused && time.Since(out.Since) > shortestInquiry {
			m.giveUp(m.usesOfAbsent(c.Endpoint))
		}
		return
	}
	i := &inquiry{Monitor: m, endpoint: c.Endpoint, opened: c.At, refused: refused, clients: []netip.Addr{c.Client}}
	if i.answered() || !m.limit.TryAccept() {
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
	if i != nil && len(i.clients) < maxClients && !slices.Contains(i.clients, c.Client) {
		i.clients = append(i.clients, c.Client)
	}
	return i != nil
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
	for ; ctx.Err() == nil && !i.answered(); budget.Sleep(ctx, lookEvery) {
		i.look()
		waited, patience := time.Since(i.opened), i.evidence.patience()
		if i.evidence.convicts() && waited >= patience {
			i.eject(ctx)
			return 0
		}
		if waited > max(patience, shortestInquiry) {
			klog.FromContext(ctx).V(2).Info("An endpoint fails, but so do its siblings; it stays in use",
				"endpoint", i.endpoint.AddrPort, "service", i.own[0].Service.Name.String())
			if i.refused {
				i.giveUp(i.own)
			}
			return 0
		}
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

func endpointOf(use model.Use) sensor.Endpoint {
	return sensor.Endpoint{Protocol: use.Port.Protocol, AddrPort: use.Endpoint}
}

// methodFor returns how to make a port answer, or nil if nothing is sure to.
func methodFor(use model.Use) probe.Method {
	const dns = 53
	switch {
	case use.Port.Protocol == model.TCP:
		return probe.Handshake
	case use.Port.Protocol == model.UDP && (use.Port.Port == dns || use.Endpoint.Port() == dns):
		return probe.Query
	}
	return nil
}

// ask probes an endpoint. Without a method it asks whether the address lives.
func (m *Monitor) ask(
	ctx context.Context, method probe.Method, endpoint netip.AddrPort, timeout time.Duration,
) report.ProbeResult {
	m.probes.Add(1)
	if method != nil {
		return method.Ask(ctx, endpoint, timeout)
	}
	result := probe.Method(probe.Handshake).Ask(ctx, netip.AddrPortFrom(endpoint.Addr(), closedPort), timeout)
	if result == report.Refused {
		return report.Answered
	}
	return result
}

// method is how to probe the endpoint itself. An empty datagram goes only to a port that was said to be closed.
func (i *inquiry) method() probe.Method {
	method := methodFor(i.own[0])
	if method == nil && i.refused && i.endpoint.Protocol == model.UDP {
		return probe.EmptyDatagram
	}
	return method
}

// probeAll probes the endpoint and, if that fails, at once its siblings and its other ports.
func (i *inquiry) probeAll(ctx context.Context) {
	e, method := &i.evidence, methodFor(i.own[0])
	e.mute, e.probe = method == nil, i.ask(ctx, i.method(), i.endpoint.AddrPort, firstTimeout)
	if e.probe == report.Answered {
		return
	}
	var (
		probes  sync.WaitGroup
		results sync.Mutex
	)
	begin := func(method probe.Method, endpoint netip.AddrPort, note func(report.ProbeResult)) {
		probes.Go(func() {
			result := i.ask(ctx, method, endpoint, secondTimeout)
			results.Lock()
			defer results.Unlock()
			note(result)
		})
	}
	lives := func(result report.ProbeResult) { e.addressLives = e.addressLives || result != report.Silent }
	if e.probe != report.Refused {
		begin(nil, i.endpoint.AddrPort, lives)
		for _, use := range i.otherPorts() {
			begin(methodFor(use), use.Endpoint, lives)
		}
	}
	begin(i.method(), i.endpoint.AddrPort, func(result report.ProbeResult) { e.probe = result })
	for _, sibling := range i.siblingsToProbe() {
		begin(method, sibling.Endpoint, func(result report.ProbeResult) {
			if result == report.Answered {
				e.siblingAnswers, e.likeSibling = true, e.likeSibling || !sibling.Local
			}
		})
	}
	probes.Wait()
}

func (i *inquiry) otherPorts() (ports []model.Use) {
	for _, use := range i.uses {
		known := func(other model.Use) bool { return endpointOf(other) == endpointOf(use) }
		if endpointOf(use) != i.endpoint && methodFor(use) != nil && !slices.ContainsFunc(ports, known) {
			ports = append(ports, use)
		}
	}
	return ports[:min(len(ports), probedPorts)]
}

// siblingsToProbe prefers those on other nodes, but takes a local one too: the others may all be on the dead node.
func (i *inquiry) siblingsToProbe() []model.Member {
	sorted := slices.Clone(i.siblings)
	slices.SortStableFunc(sorted, func(a, b model.Member) int { return model.TrueFirst(!a.Local, !b.Local) })
	if len(sorted) > probedSiblings {
		return append(sorted[:probedSiblings-1], sorted[len(sorted)-1])
	}
	return sorted
}

func (i *inquiry) complainers() []netip.Addr {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.clients)
}

// answered reports whether the endpoint has answered anybody since the first complaint. If the
// kernel cannot be asked, it is taken to have.
func (i *inquiry) answered() bool {
	const margin = 100 * time.Millisecond // An answer may have been on its way at the moment of death.
	last, err := i.sensor.LastAnswer(i.endpoint)
	if last.Sub(i.opened) > margin && i.endpoint.Protocol == model.TCP {
		i.markSelective(i.endpoint)
	}
	if last.IsZero() && err == nil && i.endpoint.Protocol == model.UDP { // That record is brief.
		last, err = i.sensor.LastAnswerTo(i.endpoint, i.complainers()[0])
	}
	return err != nil || last.After(i.opened.Add(-clockTick)) && (!i.refused || last.Sub(i.opened) > margin)
}

// clockTick is how coarse the kernel's times can be.
const clockTick = 10 * time.Millisecond

func (m *Monitor) markSelective(endpoint sensor.Endpoint) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, known := m.selective[endpoint]; known || len(m.selective) < maxRemembered {
		m.selective[endpoint] = time.Now().Add(sensor.Memory)
	}
}

// look adds what the kernel has seen. What cannot be read counts as not seen.
func (i *inquiry) look() {
	e, node := &i.evidence, &i.plan.Load().Node
	last, _ := i.sensor.LastAnswer(i.endpoint)
	e.hadClients = e.hadClients || !last.IsZero()
	for _, use := range i.uses[:min(len(i.uses), watchedSiblings)] {
		last, _ := i.sensor.LastAnswer(endpointOf(use))
		e.addressLives = e.addressLives || last.After(i.opened)
	}
	for _, client := range i.complainers() {
		if client.IsUnspecified() { // The operator has asked for these probes, so they used to be answered.
			e.formerClient = true
			continue
		}
		last, _ := i.sensor.LastAnswerTo(i.endpoint, client)
		e.formerClient = e.formerClient || !last.IsZero()
		// A network policy lets the node reach its own pods, and may deny it all others.
		favoured := node.IsLocal(client) && !e.local && e.hadClients && last.IsZero()
		e.servedElsewhere = e.servedElsewhere || slices.ContainsFunc(i.siblings, func(s model.Member) bool {
			return (!s.Local || !favoured) && i.serves(s.Endpoint, client)
		})
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	_, e.selective = i.selective[i.endpoint]
}

// serves reports whether a sibling has answered a client since the first complaint. One that
// keeps it waiting too does not count: the client's path may be slow.
func (i *inquiry) serves(sibling netip.AddrPort, client netip.Addr) bool {
	e := sensor.Endpoint{Protocol: i.endpoint.Protocol, AddrPort: sibling}
	if last, _ := i.sensor.LastAnswerTo(e, client); !last.After(i.opened) {
		return false
	}
	complains, err := i.sensor.Complains(e, client)
	return err == nil && (!complains || e.Protocol != model.TCP)
}
