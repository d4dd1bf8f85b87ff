package proxier

import (
	"net/netip"
	"slices"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/nodeport"
)

// heldPorts keeps one family's NodePorts bound, and listening only while their
// rules are in the kernel. A listener without rules would pass a load
// balancer's health check.
type heldPorts struct {
	holder    *nodeport.Holder
	addresses []netip.Addr
	added     []netip.Addr // those of addresses whose rules are not yet committed
	frontends map[rules.Frontend]bool
}

func holdable(f rules.Frontend) bool {
	return !f.Addr.IsValid() && !f.HealthCheck && f.Protocol != model.SCTP
}

func each(f rules.Frontend, addresses []netip.Addr, do func(nodeport.Port)) {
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

func except(a, b []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(a), func(addr netip.Addr) bool { return slices.Contains(b, addr) })
}

// setAddresses comes before the write that serves NodePorts on addresses.
func (h *heldPorts) setAddresses(addresses []netip.Addr) {
	gone, added := except(h.addresses, addresses), except(addresses, h.addresses)
	h.all(gone, h.holder.Release)
	h.all(added, h.holder.Reserve)
	h.addresses, h.added = addresses, append(except(h.added, gone), added...)
}

func (h *heldPorts) beforeWrite(f rules.Frontend, served bool) {
	switch {
	case !holdable(f):
	case served:
		h.frontends[f] = true
		each(f, h.addresses, h.holder.Reserve)
	default:
		each(f, h.addresses, h.holder.Pause)
	}
}

func (h *heldPorts) afterWrite(f rules.Frontend, served bool) {
	switch {
	case !holdable(f):
	case served:
		each(f, h.addresses, h.holder.Listen)
	default:
		delete(h.frontends, f)
		each(f, h.addresses, h.holder.Release)
	}
}

// pause is for when rules are known to be missing.
func (h *heldPorts) pause() {
	h.all(h.addresses, h.holder.Pause)
	h.added = h.addresses
}

// resume listens wherever the last commit has brought rules, or brought them back.
func (h *heldPorts) resume() {
	h.all(h.added, h.holder.Listen)
	h.added = nil
}
