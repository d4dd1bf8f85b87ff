package effects

import (
	"net/netip"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/nodeport"
)

// heldPorts keeps one family's NodePorts bound, and listening only while their
// rules are in the kernel. A listener without rules would pass a load
// balancer's health check.
type heldPorts struct {
	holder    *nodeport.Holder
	addresses []netip.Addr
	frontends map[plan.Frontend]bool
	paused    bool // all of them
}

func holdable(f plan.Frontend) bool {
	return !f.Addr.IsValid() && !f.HealthCheck && f.Protocol != model.SCTP
}

// heldAddresses has the wildcard only if loopback has rules too. Otherwise a
// listener would accept on localhost, where clients expect to be refused.
func heldAddresses(node *plan.Node) []netip.Addr {
	if node.NodePorts.All && node.LocalhostNodePorts {
		return []netip.Addr{netip.IPv4Unspecified()}
	}
	return node.NodePortList()
}

func each(f plan.Frontend, addresses []netip.Addr, do func(nodeport.Port)) {
	for _, addr := range addresses {
		do(nodeport.Port{Protocol: nodeport.Protocol(f.Protocol.String()), Addr: netip.AddrPortFrom(addr, f.Port)})
	}
}

func (h *heldPorts) all(addresses []netip.Addr, do func(nodeport.Port)) {
	if len(addresses) == 0 {
		return
	}
	for f := range h.frontends {
		each(f, addresses, do)
	}
}

// follow holds the NodePorts of a committed plan.
func (h *heldPorts) follow(p *plan.Plan, touched []plan.Frontend) {
	hold := func(port nodeport.Port) {
		h.holder.Reserve(port)
		h.holder.Listen(port)
	}
	addresses := heldAddresses(&p.Node)
	h.all(model.Without(h.addresses, addresses), h.holder.Release)
	for _, f := range touched {
		switch _, served := p.Winner(f); {
		case !holdable(f):
		case served:
			h.frontends[f] = true
			each(f, addresses, hold)
		default:
			delete(h.frontends, f)
			each(f, addresses, h.holder.Release)
		}
	}
	if h.paused {
		h.all(addresses, hold)
	} else {
		h.all(model.Without(addresses, h.addresses), hold)
	}
	h.addresses, h.paused = addresses, false
}

func (h *heldPorts) pause(frontends []plan.Frontend) {
	for _, f := range frontends {
		if h.frontends[f] {
			each(f, h.addresses, h.holder.Pause)
		}
	}
}

func (h *heldPorts) pauseAll() {
	h.all(h.addresses, h.holder.Pause)
	h.paused = true
}

// ExemptHostPorts leaves the ports that are needed to pods on the host's network.
func ExemptHostPorts(holder *nodeport.Holder, needed map[model.HostPort]bool) {
	for port, isNeeded := range needed {
		if number := (nodeport.Number{Protocol: nodeport.Protocol(port.Protocol.String()), Port: port.Port}); isNeeded {
			holder.Exempt(number, "a Service's target port, which a pod on the host's network may need")
		} else {
			holder.Unexempt(number)
		}
	}
}
