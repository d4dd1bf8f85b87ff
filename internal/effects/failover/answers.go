package failover

import (
	"net/netip"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane/sensor"
	"github.com/sluice/sluice/internal/model"
)

// This file has the evidence of the clients' own traffic. What cannot be read counts as not seen.

func (i *inquiry) complainers() []netip.Addr {
	i.mu.Lock()
	defer i.mu.Unlock()
	return slices.Clone(i.clients)
}

// answered reports whether the endpoint has answered anybody since the first complaint. If the
// kernel cannot be asked, it is taken to have.
func (i *inquiry) answered() bool {
	last, err := i.sensor.LastAnswer(i.endpoint)
	if last.Sub(i.opened) > inFlight && i.endpoint.Protocol == model.TCP {
		i.markSelective(i.endpoint)
	}
	if last.IsZero() && err == nil && i.endpoint.Protocol == model.UDP { // That record is brief.
		last, err = i.sensor.LastAnswerTo(i.endpoint, i.complainers()[0])
	}
	return err != nil || i.showsLife(last)
}

const (
	// clockTick is how coarse the kernel's times can be.
	clockTick = 10 * time.Millisecond
	// inFlight is how long an answer can be on its way that was sent before the moment of death.
	inFlight = 100 * time.Millisecond
)

// showsLife reports whether an answer was sent after the fault of the first complaint. Silence is
// noticed at least half a second after the fault, but a refusal at once.
func (i *inquiry) showsLife(answer time.Time) bool {
	if i.refused {
		return answer.Sub(i.opened) > inFlight
	}
	return answer.Sub(i.opened) > -clockTick
}

func (m *Monitor) markSelective(endpoint sensor.Endpoint) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, known := m.selective[endpoint]; known || len(m.selective) < maxRemembered {
		m.selective[endpoint] = time.Now().Add(sensor.Memory)
	}
}

// lookAtEndpoint adds whom the endpoint and its address have answered.
func (i *inquiry) lookAtEndpoint() {
	e := &i.evidence
	last, _ := i.sensor.LastAnswer(i.endpoint)
	e.hadClients = e.hadClients || !last.IsZero()
	for _, use := range i.uses[:min(len(i.uses), watchedSiblings)] {
		last, _ := i.sensor.LastAnswer(endpointOf(use))
		e.addressLives = e.addressLives || i.showsLife(last)
	}
	for _, client := range i.complainers() {
		// The operator has asked for the scheduled probes, so they used to be answered.
		e.pinned = e.pinned || client.IsUnspecified()
		e.formerClient = e.formerClient || client.IsUnspecified() || i.usedToAnswer(client)
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	_, e.selective = i.selective[i.endpoint]
	e.maybeLate = i.endpoint.Protocol != model.TCP && !i.refused && !i.renewed
}

func (i *inquiry) usedToAnswer(client netip.Addr) bool {
	last, _ := i.sensor.LastAnswerTo(i.endpoint, client)
	return !last.IsZero()
}

// servedElsewhere reports whether a sibling has answered a client since the endpoint has failed it.
func (i *inquiry) servedElsewhere() bool {
	since := i.opened
	if i.endpoint.Protocol == model.TCP && !i.refused {
		since = since.Add(-900 * time.Millisecond) // The first SYN was sent at least a second earlier.
	}
	node, clients := &i.plan.Load().Node, i.complainers()
	return slices.ContainsFunc(i.siblings, func(s model.Member) bool {
		sibling := sensor.Endpoint{Protocol: i.endpoint.Protocol, AddrPort: s.Endpoint}
		last, _ := i.sensor.LastAnswer(sibling)
		return last.After(since) && slices.ContainsFunc(clients, func(client netip.Addr) bool {
			// A network policy lets the node reach its own pods, and may deny it all others.
			favoured := s.Local && !i.evidence.local && node.IsLocal(client) && !i.usedToAnswer(client)
			return !favoured && i.serves(sibling, client, since)
		})
	})
}

// serves reports whether a sibling has answered a client. One that keeps it waiting
// too does not count: the client's path may be slow.
func (i *inquiry) serves(sibling sensor.Endpoint, client netip.Addr, since time.Time) bool {
	if last, _ := i.sensor.LastAnswerTo(sibling, client); !last.After(since) {
		return false
	}
	complains, err := i.sensor.Complains(sibling, client)
	return err == nil && (!complains || sibling.Protocol != model.TCP)
}
