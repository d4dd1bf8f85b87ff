// Package layout turns a plan into the chains, sets and elements of one
// nftables table. It is pure: the same plan gives the same table, whatever came
// before.
//
// The kernel checks a whole table again whenever it gets a new rule or a new
// verdict, but not when it gets plain data. So endpoints are data, in maps from
// a list and a slot to an address. A port has each list once, whatever the number
// of its frontends. Ports with one frontend also share the rules that draw a slot.
//
// The table, its filter chains and its top-level maps have kube-proxy's names.
// After a rollback kube-proxy refills those and empties our other chains, so
// that nothing of ours is reached.
package layout

import (
	"fmt"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/pkg/ipfamily"
)

// Table is the name of the table in each family.
const Table = "kube-proxy"

// ownPrefix starts the name of each chain that kube-proxy does not have. It
// takes such a name for that of a Service that is gone, and deletes the chain.
const ownPrefix = "service-sluice/"

// The time to read a set grows with the square of its size, so those that hold
// endpoints or clients come in shards.
const (
	addressShards = 128
	listShards    = 128
	clientShards  = 128
)

// AffinityCapacity is the number of entries that one set of clients holds. A client
// takes one for its Service and one for each port. As a multiple of 65,536 it makes
// the kernel start with a small hash table.
const AffinityCapacity = 1 << 19

// Role says what a set is for, and so when in a change it must be written.
type Role uint8

// The roles. Additions in this order keep every frontend working, wherever a
// change is cut in two.
const (
	Data     Role = iota // what rules look up
	Refusals             // frontends without endpoints
	Dispatch             // frontends with endpoints
	Guard                // addresses whose other ports are refused
	Affinity             // filled by packets
)

// Set is a set with its Role.
type Set struct {
	ruleset.Set
	Role Role
}

// Layout has the sets of one family. It is safe for concurrent use.
type Layout struct {
	ip   ruleset.IP
	sets map[string]*Set
	// NoHash makes source-hash Services random, for a kernel without jhash.
	NoHash bool
	// RouteLocalnet says that the sysctl of that name is on, whoever set it.
	RouteLocalnet bool

	addresses, nodePorts               frontendSets
	clusterIPs, nodePortIPs, sameDigit *Set
	healthChecks, droppedNodePorts     *Set

	byAddress [addressShards]*Set // frontend and slot to endpoint
	lists     [listShards]*listShard
	clients   [clientShards]clientShard
	// stickyKey is a frontend's address and port, and a number for its protocol and a kind of
	// element. Those share a field since nft 1.0.6 cannot describe a key of more than four.
	stickyKey ruleset.Tuple
}

// frontendSets has the sets for frontends with an address, or for NodePorts.
type frontendSets struct {
	key      ruleset.Tuple
	dispatch *Set
	// refusals is plain data. A verdict would make the kernel check the table for each Service that is still empty.
	refusals *Set
	// counters has every frontend. dispatch must be declared as kube-proxy declares
	// it, without counters, and nft then loads no element that has one.
	counters *Set
}

// lookUp counts a connection to a frontend, and follows its verdict.
func (s *frontendSets) lookUp() ruleset.Rule {
	return ruleset.Join(ruleset.In(s.key, ruleset.Is, &s.counters.Set), ruleset.Dispatch(&s.dispatch.Set))
}

// refuse rejects a connection to a frontend without endpoints, if it also passes these matches.
func (s *frontendSets) refuse(matches ...ruleset.Rule) ruleset.Rule {
	empty := []ruleset.Rule{ruleset.In(s.key, ruleset.Is, &s.refusals.Set)}
	return ruleset.Join(append(append(empty, matches...), ruleset.Goto(rejectChain))...)
}

// listShard has maps whose keys start with a listID. In a clientShard they start with a frontend.
type listShard struct {
	endpoints *Set // slot to endpoint
	// In its place, a list with affinity has:
	slots   *Set // slot to token
	links   *Set // address to address
	members *Set // token or address to endpoint
}

// New returns a family's Layout.
func New(family ipfamily.Family) *Layout {
	ip := ruleset.For(family)
	l := &Layout{ip: ip, sets: map[string]*Set{}}
	address, port := ruleset.Tuple{ip.Destination}, ruleset.Tuple{ruleset.Protocol, ruleset.Port}
	l.addresses = l.frontendSets("service-ips", address.With(port...))
	l.nodePorts = l.frontendSets("service-nodeports", port)
	l.droppedNodePorts = l.add(Refusals, ruleset.Set{Name: "no-endpoint-nodeports", Key: port, Verdicts: true})
	l.clusterIPs = l.add(Guard, ruleset.Set{Name: "cluster-ips", Key: address})
	l.healthChecks = l.add(Data, ruleset.Set{Name: "health-check-ports", Key: port})
	// kube-proxy may delete its own set, nodeport-ips, and fails while a rule of ours uses that.
	l.nodePortIPs = l.add(Data, ruleset.Set{Name: "nodeport-addresses", Key: address})
	l.sameDigit = l.add(Data, ruleset.Set{Name: "same-digit", Key: address.With(address...)})
	l.stickyKey = address.With(ruleset.Port, ruleset.Constant(0))
	l.addShards()
	l.addFormerSets()
	return l
}

func (l *Layout) frontendSets(dispatch string, key ruleset.Tuple) frontendSets {
	return frontendSets{
		key:      key,
		dispatch: l.add(Dispatch, ruleset.Set{Name: dispatch, Key: key, Verdicts: true}),
		refusals: l.add(Refusals, ruleset.Set{Name: "refused-" + dispatch, Key: key}),
		counters: l.add(Data, ruleset.Set{Name: "counted-" + dispatch, Key: key, Counts: true}),
	}
}

func (l *Layout) addShards() {
	number, address := ruleset.Constant(0), ruleset.Tuple{l.ip.Destination}
	endpoint, list := address.With(ruleset.Port), listID(0).tuple()
	data := func(name string, i int, key, data ruleset.Tuple) *Set {
		return l.add(Data, ruleset.Set{Name: fmt.Sprint(name, "-", i), Key: key, Data: data})
	}
	clients := func(name string, i int) *Set {
		name, key := fmt.Sprint("clients-", name, "-", i), ruleset.Tuple{l.ip.Source, l.ip.Destination}
		return l.add(Affinity, ruleset.Set{Name: name, Key: key, Capacity: AffinityCapacity})
	}
	for i := range l.byAddress {
		l.byAddress[i] = data("endpoints-by-address", i, l.addresses.key.With(number), endpoint)
	}
	for i := range l.lists {
		l.lists[i] = &listShard{
			endpoints: data("endpoints-by-list", i, list.With(number), endpoint),
			slots:     data("token-slots", i, list.With(number), address),
			links:     data("token-links", i, list.With(address...), address),
			members:   data("token-endpoints", i, list.With(address...), endpoint),
		}
	}
	for i := range l.clients {
		l.clients[i] = clientShard{i, clients("high", i), clients("low", i), clients("token", i), &listShard{
			slots:   data("frontend-token-slots", i, l.stickyKey.With(number), address),
			links:   data("frontend-token-links", i, l.stickyKey.With(address...), address),
			members: data("frontend-token-endpoints", i, l.stickyKey.With(address...), endpoint),
		}}
	}
}

func (l *Layout) add(role Role, set ruleset.Set) *Set {
	l.sets[set.Name] = &Set{set, role}
	return l.sets[set.Name]
}

// Set returns nil for a name that no plan's table has.
func (l *Layout) Set(name string) *Set { return l.sets[name] }

// MayHave reports whether some plan's table could have a chain of that name.
func MayHave(chain string) bool {
	return strings.HasPrefix(chain, ownPrefix) || !strings.Contains(chain, "/")
}

// Part is a piece of a table. Parts share chains and sets, but no elements.
type Part struct {
	// Chains come after those that they lead to.
	Chains []ruleset.Chain
	Sets   []*Set
	// Elements yields those of one of the Sets.
	Elements func(set *Set, yield func(ruleset.Element))
}
