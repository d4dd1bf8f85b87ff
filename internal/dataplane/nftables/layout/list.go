package layout

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

// scope says which of a port's endpoints a list has. It is part of the names of the list's chains.
type scope string

const (
	clusterScope scope = "cluster"
	localScope   scope = "local"
)

func (s scope) of(port *model.Port) []netip.AddrPort {
	if s == localScope {
		return port.Local
	}
	return port.Cluster
}

func (s scope) weightsOf(port *model.Port) model.Weights {
	if s == localScope {
		return port.LocalWeights
	}
	return port.ClusterWeights
}

// scopesOf returns those to which some frontend of a port leads.
func scopesOf(r *model.Resolved, port *model.Port) (scopes []scope) {
	if plan.UsesCluster(r, port) {
		scopes = append(scopes, clusterScope)
	}
	if plan.UsesLocal(r, port) {
		scopes = append(scopes, localScope)
	}
	return scopes
}

// listID starts the keys of a list that has a chain of its own. Its lowest bits
// are zero, to tell apart the list's kinds of element in one map.
type listID uint64

const listKinds listID = 4

func listIDOf(owner plan.Frontend, s scope) listID {
	sum := sha256.Sum256([]byte(owner.String() + "/" + string(s)))
	return listID(binary.BigEndian.Uint64(sum[:])) &^ (listKinds - 1)
}

// listIDIn returns the listID with which a key starts.
func listIDIn(key string) listID {
	high, low := binary.NativeEndian.Uint32([]byte(key[:4])), binary.NativeEndian.Uint32([]byte(key[4:8]))
	return (listID(high)<<32 | listID(low)) &^ (listKinds - 1)
}

func (id listID) tuple() ruleset.Tuple {
	return ruleset.Tuple{ruleset.Constant(uint32(id >> 32)), ruleset.Constant(uint32(id))}
}

func (id listID) bytes() ruleset.Bytes {
	return make(ruleset.Bytes, 0, 64).Number(uint32(id >> 32)).Number(uint32(id))
}

// list is a port's endpoints in one scope, and the chain that chooses among them.
//
// Most ports have one frontend. The packet's destination is then the key of the
// list, so that one chain serves many. A list that several frontends share has
// its key in its rules, and so a chain of its own.
type list struct {
	*route
	schedule
	scope scope
	name  string // of the chain
	// prelude returns the rules that come first. It may be nil.
	prelude func() []ruleset.Rule

	id     listID // zero under a shared chain
	set    *Set
	sticky *sticky // in place of the set, with affinity
}

// newList returns a list that has endpoints. The role names the prelude of a shared chain.
func (r *route) newList(role string, s scope) *list {
	port := r.claim.Port
	l := &list{route: r, scope: s, schedule: schedule{r.claim.Scheduler, s.of(port), s.weightsOf(port), port.Turn}}
	if l.scheduler == model.SourceHash && r.layout.NoHash {
		l.scheduler = model.Random
	}
	if r.claim.External(port) {
		l.id, l.name = listIDOf(r.owner, s), r.ownName(string(s)+"-endpoints")
	} else if l.scheduler == model.RoundRobin { // It keeps its count in the rule.
		// This chain has the prelude. It must keep that for as long as a verdict leads here, hence another name.
		l.id, l.name = listIDOf(r.owner, s), r.ownName(role+"-in-turn-"+string(s))
	}
	switch {
	case r.claim.Service.AffinitySeconds > 0:
		l.makeSticky(role)
	case l.id == 0:
		l.set = r.layout.byAddress[r.hash%addressShards]
		l.name = ownPrefix + role + "/" + l.drawsName() + "/" + l.set.Name
	default:
		l.set = l.shard().endpoints
	}
	return l
}

func (l *list) shard() *listShard { return l.layout.lists[l.id/listKinds%listShards] }

// drawsName is the same for lists that have the same draws.
func (l *list) drawsName() string { return l.scheduler.String() + "-" + strconv.Itoa(int(l.class())) }

func (l *list) chains() []ruleset.Chain {
	var chains []ruleset.Chain
	if l.scheduler == model.RoundRobin {
		chains = append(chains, l.turnChain())
	}
	if l.sticky != nil {
		chains = append(chains, l.sticky.chains()...)
	}
	return append(chains, ruleset.Chain{Name: l.name, Rules: l.rules})
}

// turnChain has round-robin's count.
func (l *list) turnChain() ruleset.Chain {
	return ruleset.Chain{Name: l.ownName(string(l.scope) + "-turn"), Rules: func() []ruleset.Rule {
		if l.sticky != nil {
			return []ruleset.Rule{l.sticky.draw(l.inTurn())}
		}
		return []ruleset.Rule{l.send(l.id.tuple().With(l.inTurn()), l.set)}
	}}
}

func (l *list) sets() []*Set {
	if l.sticky != nil {
		return l.sticky.sets()
	}
	return []*Set{l.set}
}

func (l *list) opening() []ruleset.Rule {
	if l.prelude == nil {
		return nil
	}
	return l.prelude()
}

func (l *list) rules() []ruleset.Rule {
	rules := l.opening()
	if l.sticky != nil {
		return append(rules, l.sticky.rules()...)
	}
	if l.scheduler == model.RoundRobin {
		rules = append(rules, slices.Repeat([]ruleset.Rule{ruleset.Jump(l.turnChain().Name)}, l.turnTries())...)
	}
	for _, d := range l.draws() {
		slot := l.value(d, l.layout.ip.Source)
		if l.id == 0 {
			rules = append(rules, l.layout.ip.DNAT(l.layout.addresses.key.With(slot), &l.set.Set))
		} else {
			rules = append(rules, l.send(l.id.tuple().With(slot), l.set))
		}
	}
	return rules
}

// send is DNAT by a key that has no port. nft then wants the protocol named.
func (l *list) send(key ruleset.Tuple, set *Set) ruleset.Rule {
	return ruleset.Join(ruleset.OfProtocol(uint8(l.frontend.Protocol)), l.layout.ip.DNAT(key, &set.Set))
}

func (l *list) elements(set *Set, yield func(ruleset.Element)) {
	if l.sticky != nil {
		l.sticky.elements(set, yield)
	}
	if set != l.set {
		return
	}
	prefix := l.id.bytes()
	if l.id == 0 {
		prefix = append(prefix[:0], l.key...)
	}
	for slot, i := range l.slots() {
		key, e := prefix.Number(slot), l.endpoints[i]
		yield(element(key, key.Addr(e.Addr()).Port(e.Port())))
	}
}

// element makes one string of a key and of the key followed by a value, which
// halves the allocations of a full load.
func element(key, both ruleset.Bytes) ruleset.Element {
	text := string(both)
	return ruleset.Element{Key: text[:len(key)], Value: text[len(key):]}
}
