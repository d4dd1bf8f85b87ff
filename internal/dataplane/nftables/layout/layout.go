// Package layout turns a plan into the chains, sets and elements of one
// nftables table. It is pure: the same plan gives the same table, whatever came
// before.
//
// The kernel checks a whole table again whenever it gets a new rule or a new
// verdict, but not when it gets plain data. So endpoints are data, in maps from
// a frontend and a slot to an address, and the rules that draw a slot are shared
// by all frontends of about the same size.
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
// endpoints come in shards. There are at most 2,768 NodePorts by default.
const (
	addressShards  = 128
	nodePortShards = 16
	clientShards   = 128
)

// AffinityCapacity is the number of clients that one affinity map holds. As a
// multiple of 65,536 it makes the kernel start with a small hash table.
const AffinityCapacity = 1 << 18

// Role says what a set is for, and so when in a change it must be written.
type Role uint8

// The roles. Additions in this order keep every frontend working, wherever a
// change is cut in two.
const (
	Data     Role = iota // what rules look up
	Refusals             // frontends without endpoints
	Dispatch             // frontends with endpoints
	Guard                // ClusterIPs, whose other ports are refused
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
	clients                            []*Set
}

// frontendSets has the sets for frontends with an address, or for NodePorts.
type frontendSets struct {
	key ruleset.Tuple
	// originalKey still finds the frontend once the packet has been readdressed.
	originalKey        ruleset.Tuple
	dispatch, refusals *Set
	shards             []shard
}

type shard struct {
	endpoints *Set // frontend and slot to endpoint
	// In its place, a Service with affinity has:
	addresses *Set // frontend and slot to address
	members   *Set // frontend, list and address to endpoint
}

// New returns a family's Layout.
func New(family ipfamily.Family) *Layout {
	ip := ruleset.For(family)
	l := &Layout{ip: ip, sets: map[string]*Set{}}
	address, port := ruleset.Tuple{ip.Destination}, ruleset.Tuple{ruleset.Protocol, ruleset.Port}
	l.addresses = l.frontendSets("service-ips", "no-endpoint-services", "", address.With(port...), addressShards)
	l.addresses.originalKey = ruleset.Tuple{ip.OriginalDestination}.With(port...)
	l.nodePorts = l.frontendSets("service-nodeports", "no-endpoint-nodeports", "nodeport-", port, nodePortShards)
	l.clusterIPs = l.add(Guard, ruleset.Set{Name: "cluster-ips", Key: address})
	l.nodePortIPs = l.add(Data, ruleset.Set{Name: "nodeport-ips", Key: address})
	l.sameDigit = l.add(Data, ruleset.Set{Name: "same-digit", Key: address.With(address...)})
	for i := range clientShards {
		key := ruleset.Tuple{ip.Source, ruleset.Constant(0)}
		l.clients = append(l.clients, l.add(Affinity, ruleset.Set{Name: fmt.Sprint("clients-", i), Key: key, Data: address, Capacity: AffinityCapacity}))
	}
	return l
}

func (l *Layout) frontendSets(dispatch, refusals, prefix string, key ruleset.Tuple, shards int) frontendSets {
	sets := frontendSets{
		key: key, originalKey: key,
		dispatch: l.add(Dispatch, ruleset.Set{Name: dispatch, Key: key, Verdicts: true}),
		refusals: l.add(Refusals, ruleset.Set{Name: refusals, Key: key, Verdicts: true}),
	}
	slot, address := key.With(ruleset.Constant(0)), ruleset.Tuple{l.ip.Destination}
	for i := range shards {
		data := func(name string, key, data ruleset.Tuple) *Set {
			return l.add(Data, ruleset.Set{Name: fmt.Sprint(prefix, name, "-", i), Key: key, Data: data})
		}
		sets.shards = append(sets.shards, shard{
			endpoints: data("endpoints", slot, address.With(ruleset.Port)),
			addresses: data("addresses", slot, address),
			members:   data("members", slot.With(address...), address.With(ruleset.Port)),
		})
	}
	return sets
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
