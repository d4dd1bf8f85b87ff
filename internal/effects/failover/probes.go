package failover

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/effects/probe"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/report"
)

// This file has the evidence that the node gathers by asking.

const (
	// Most complaints end with a first, short probe that is answered.
	firstTimeout, secondTimeout = 100 * time.Millisecond, 400 * time.Millisecond
	probedSiblings, probedPorts = 3, 2
	// closedPort is one that hardly any pod listens on, so that an address that lives refuses it.
	closedPort = 1
)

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
		unsure  bool
	)
	begin := func(method probe.Method, endpoint netip.AddrPort, note func(report.ProbeResult)) {
		probes.Go(func() {
			result := i.ask(ctx, method, endpoint, secondTimeout)
			results.Lock()
			defer results.Unlock()
			note(result)
		})
	}
	lives := func(result report.ProbeResult) {
		unsure = unsure || result == report.NotDialled
		e.addressLives = e.addressLives || result == report.Answered || result == report.Refused
	}
	if e.probe != report.Refused {
		begin(nil, i.endpoint.AddrPort, lives)
		for _, use := range i.otherPorts() {
			begin(methodFor(use), use.Endpoint, lives)
		}
	}
	begin(i.method(), i.endpoint.AddrPort, func(result report.ProbeResult) {
		if e.probe != report.Refused || result == report.Answered { // The kernel limits the rate of ICMP errors.
			e.probe = result
		}
	})
	for _, sibling := range i.siblingsToProbe() {
		begin(method, sibling.Endpoint, func(result report.ProbeResult) {
			if result == report.Answered {
				e.siblingAnswers, e.likeSibling = true, e.likeSibling || !sibling.Local
			}
		})
	}
	probes.Wait()
	if unsure && !e.addressLives {
		e.probe = report.NotDialled
	}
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
