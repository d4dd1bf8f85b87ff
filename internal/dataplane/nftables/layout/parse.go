package layout

import (
	"net/netip"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// ownerOf is the inverse of ownName.
func ownerOf(chain string) (plan.Frontend, bool) {
	words := strings.Split(chain, "/")
	if len(words) != 5 {
		return plan.Frontend{}, false
	}
	addr, _ := netip.ParseAddr(strings.ReplaceAll(words[2], "_", ":")) // A NodePort has none.
	port, err := strconv.ParseUint(words[4], 10, 16)
	return plan.Frontend{Addr: addr, Port: uint16(port), Protocol: model.ParseProtocol(strings.ToUpper(words[3]))}, err == nil
}

// FrontendOf returns the frontend that a key of one of its sets starts with.
func (l *Layout) FrontendOf(set *Set, key string) plan.Frontend {
	tuple := l.addresses.key
	if set.Key[0].Text == ruleset.Protocol.Text {
		tuple = l.nodePorts.key
	}
	f := tuple.Parse(key)
	return plan.Frontend{Addr: f.Addr, Port: f.Port, Protocol: model.Protocol(f.Protocol)}
}

// EndpointOf returns the endpoint of an element, or false for a set that has none.
func EndpointOf(set *Set, e ruleset.Element) (netip.AddrPort, bool) {
	if len(set.Data) != 2 {
		return netip.AddrPort{}, false
	}
	f := set.Data.Parse(e.Value)
	return netip.AddrPortFrom(f.Addr, f.Port), true
}

// Counted returns the top-level maps that can have a frontend, and its key in them.
func (l *Layout) Counted(f plan.Frontend) (sets []*Set, key string) {
	s, k := l.locate(f)
	return []*Set{s.dispatch, s.refusals}, string(k)
}
