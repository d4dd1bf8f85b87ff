package layout

import (
	"net/netip"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// ownerIn is the inverse of ownName.
func ownerIn(chain string) (plan.Frontend, bool) {
	words := strings.Split(chain, "/")
	if len(words) != 5 {
		return plan.Frontend{}, false
	}
	addr, _ := netip.ParseAddr(strings.ReplaceAll(words[2], "_", ":")) // A NodePort has none.
	port, err := strconv.ParseUint(words[4], 10, 16)
	return plan.Frontend{
		Addr: addr, Port: uint16(port), Protocol: model.ParseProtocol(strings.ToUpper(words[3])),
	}, err == nil
}

// FrontendOf returns the frontend that a key of one of its sets starts with.
func (l *Layout) FrontendOf(set *Set, key string) plan.Frontend {
	if set.Key[0].Text != ruleset.Protocol.Text && set.Key[1].Text == ruleset.Port.Text {
		f := l.stickyKey.Parse(key)
		return plan.Frontend{Addr: f.Addr, Port: f.Port, Protocol: model.Protocol(f.Number >> 8)}
	}
	tuple := l.addresses.key
	if set.Key[0].Text == ruleset.Protocol.Text {
		tuple = l.nodePorts.key
	}
	f := tuple.Parse(key)
	return plan.Frontend{Addr: f.Addr, Port: f.Port, Protocol: model.Protocol(f.Protocol)}
}

// Served reads back the endpoints in a table's elements. It returns a function for
// those of a frontend whose verdict is that chain. They are sorted, and must not be changed.
func (l *Layout) Served(contents map[*Set]map[string]string) func(plan.Frontend, string) []netip.AddrPort {
	byFrontend, byList := map[plan.Frontend][]netip.AddrPort{}, map[listID][]netip.AddrPort{}
	for set, elements := range contents {
		for key, value := range elements {
			if len(set.Data) != 2 || key == "" {
				continue
			}
			fields := set.Data.Parse(value)
			e := netip.AddrPortFrom(fields.Addr, fields.Port)
			if set.Key[0].Text == ruleset.Constant(0).Text {
				byList[listIDIn(key)] = append(byList[listIDIn(key)], e)
			} else {
				f := l.FrontendOf(set, key)
				byFrontend[f] = append(byFrontend[f], e)
			}
		}
	}
	byOwner := map[plan.Frontend][]netip.AddrPort{}
	return func(f plan.Frontend, chain string) []netip.AddrPort {
		owner, named := ownerIn(chain)
		if _, known := byOwner[owner]; named && !known {
			byOwner[owner] = model.Union(byList[listIDOf(owner, clusterScope)], byList[listIDOf(owner, localScope)])
		}
		if named && len(byOwner[owner]) > 0 {
			return byOwner[owner]
		}
		return model.Union(byFrontend[f], nil)
	}
}

// Counted returns the set that counts a frontend's connections, and its key in it.
func (l *Layout) Counted(f plan.Frontend) (set *Set, key string) {
	sets, k := l.locate(f)
	return sets.counters, string(k)
}
