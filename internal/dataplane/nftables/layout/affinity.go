package layout

import (
	"math/bits"
	"net/netip"
	"slices"
	"strconv"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// sticky is a list with affinity. Its rules look in the Memory for the client's
// token, or draw one, and then remember it and translate it to an endpoint.
//
// Each step needs the result of the one before. nft has no variables, so that is
// parked in the packet's destination, which DNAT overwrites in the end.
//
// The tokens of one bucket are linked by elements, and a remembered token counts
// only if those links lead to it. An endpoint that leaves thus loses its clients
// at once, and no entry has to be found and deleted.
//
// Lists without a listID share their chains. Conntrack's record of the destination
// then starts their keys, and their trails are elements too.
type sticky struct {
	list *list
	*listShard
	Memory

	cached []token
	// variant is the same for lists that can share their chains. It is empty for a list with its own.
	variant string
}

// makeSticky gives a list affinity. The role is as in newList.
func (l *list) makeSticky(role string) {
	s := &sticky{list: l, listShard: l.shard(), Memory: l.layout.MemoryOf(l.claim.Resolved)}
	l.sticky = s
	if l.id == 0 {
		s.listShard = s.lists
		s.variant = l.frontend.Protocol.String() + "-" + l.drawsName() + "-" + strconv.Itoa(s.steps())
		l.name = s.name(role) + "-" + strconv.Itoa(int(l.claim.Service.AffinitySeconds)) + "s"
	}
}

// A list's kinds of element in the links, added to its listID.
const (
	// From a bucket to its first token, and from each token to the next.
	nextEndpoint listID = iota
	// The same without the addresses that have several endpoints, of which a pod's token names none.
	nextPod
	// From a token to its endpoint's address. DNAT leaves a packet as it is if the
	// endpoint is the frontend itself, so it must have that address by then.
	ownAddress
	// Under shared chains, from zero and from each bucket to the same on the list's trail, or on the pod's.
	onListTrail
	onPodTrail
)

// A list's kinds of element in the members.
const (
	byToken listID = iota
	byOwnAddress
)

func (s *sticky) name(role string) string {
	if s.variant != "" {
		return s.chainName(role + "-" + s.variant)
	}
	return s.list.ownName(string(s.list.scope) + "-" + role)
}

// key starts the keys of one kind of element, and keyBytes is its value.
func (s *sticky) key(kind listID) ruleset.Tuple {
	if s.variant == "" {
		return (s.list.id + kind).tuple()
	}
	return ruleset.Tuple{s.layout.ip.OriginalDestination, ruleset.Port, ruleset.Constant(s.protocolAnd(kind))}
}

func (s *sticky) keyBytes(kind listID) ruleset.Bytes {
	if s.variant == "" {
		return (s.list.id + kind).bytes()
	}
	f := s.list.frontend
	return make(ruleset.Bytes, 0, 64).Addr(f.Addr).Port(f.Port).Number(s.protocolAnd(kind))
}

func (s *sticky) protocolAnd(kind listID) uint32 {
	return uint32(s.list.frontend.Protocol)<<8 | uint32(kind)
}

func (s *sticky) sets() []*Set { return []*Set{s.slots, s.links, s.members, s.High, s.low, s.tokens} }

func (s *sticky) chains() []ruleset.Chain {
	return append(s.sharedChains(),
		ruleset.Chain{Name: s.name("known-endpoint"), Rules: func() []ruleset.Rule { return s.walk(nextEndpoint, 0) }},
		ruleset.Chain{Name: s.name("known-pod"), Rules: func() []ruleset.Rule { return s.walk(nextPod, portBits) }},
		ruleset.Chain{Name: s.name("draw"), Rules: s.drawRules},
		ruleset.Chain{Name: s.name("choose"), Rules: s.chooseRules},
	)
}

// trail returns the one that onListTrail or onPodTrail stands for.
func (s *sticky) trail(kind listID) trail {
	if kind == onPodTrail {
		return s.podTrail()
	}
	return s.listTrail(s.list.claim.Port, s.list.scope)
}

func (s *sticky) parkTrail(kind listID) ruleset.Rule {
	if s.variant == "" {
		return s.park(s.trail(kind))
	}
	return ruleset.Join(s.park(0), s.followLink(kind))
}

// rememberBucket puts the parked token's bucket on both trails.
func (s *sticky) rememberBucket() (rules []ruleset.Rule) {
	remember := func(t trail) ruleset.Rule { return ruleset.Join(s.remember(s.low, t), s.remember(s.High, t|lowDigit)) }
	if s.variant == "" {
		return []ruleset.Rule{s.keepBucket(), remember(s.trail(onListTrail)), remember(s.trail(onPodTrail))}
	}
	for _, kind := range []listID{onListTrail, onPodTrail} {
		rules = append(rules, s.keepBucket(), ruleset.Join(s.followLink(kind), remember(0)))
	}
	return rules
}

// memberTokens returns a token for each endpoint.
func (s *sticky) memberTokens() []token {
	if s.cached == nil {
		s.cached = s.listTokens(s.list.claim.Port, s.list.scope)
	}
	return s.cached
}

func (s *sticky) park(t token) ruleset.Rule {
	return s.layout.ip.Readdress(s.layout.ip.Address(s.layout.addr(t)))
}

func (s *sticky) keepBucket() ruleset.Rule {
	return s.layout.ip.Readdress(ruleset.Masked(s.layout.ip.Destination, s.layout.addr(bucketBits)))
}

// parkedKey is the key of one kind of element for what is parked.
func (s *sticky) parkedKey(kind listID) ruleset.Tuple {
	return s.key(kind).With(s.layout.ip.Destination)
}

func (s *sticky) followLink(kind listID) ruleset.Rule {
	return s.layout.ip.ReaddressBy(s.parkedKey(kind), &s.links.Set)
}

// rules are those of the list's chain.
func (s *sticky) rules() []ruleset.Rule {
	return slices.Concat([]ruleset.Rule{
		ruleset.Jump(s.name("choose")),
		ruleset.Join(s.remember(s.tokens, 0), s.remember(s.tokens, portBits)),
	}, s.rememberBucket(), []ruleset.Rule{
		ruleset.Jump(s.name("known-endpoint")), // It leads from the bucket back to the token.
	}, s.send(), s.fallback())
}

// send translates to the endpoint of the parked token.
func (s *sticky) send() []ruleset.Rule {
	return []ruleset.Rule{
		ruleset.Join(s.followLink(ownAddress), s.list.send(s.parkedKey(byOwnAddress), s.members)),
		s.list.send(s.parkedKey(byToken), s.members),
	}
}

// fallback serves a client for which the Memory has no room, or whose endpoint has left just now.
func (s *sticky) fallback() []ruleset.Rule {
	restore := s.layout.ip.Readdress(s.layout.ip.OriginalDestination)
	return slices.Concat([]ruleset.Rule{ruleset.Jump(s.name("draw"))}, s.send(), []ruleset.Rule{restore})
}

// chooseRules park the token of the client's endpoint, or else that of its pod on
// another port, or else a drawn one. A trail that leads nowhere is forgotten, so
// that an endpoint which returns does not take its clients back.
func (s *sticky) chooseRules() (rules []ruleset.Rule) {
	found := s.returnIfParked()
	recall := func(kind listID, walk string) {
		park := s.parkTrail(kind)
		for _, order := range []string{rising, falling} {
			rules = append(rules, ruleset.Join(park, ruleset.Jump(s.findChain(order))), ruleset.Jump(walk), found)
		}
		rules = append(rules, ruleset.Join(park, ruleset.Jump(s.forgetChain())))
	}
	recall(onListTrail, s.name("known-endpoint"))
	recall(onPodTrail, s.name("known-pod"))
	return append(rules, ruleset.Goto(s.name("draw")))
}

// steps is how many tokens a walk tries. It is rounded up, so that few changes of endpoints change it.
func (s *sticky) steps() int {
	var sizes [bucketBits + 1]uint
	for _, t := range s.memberTokens() {
		sizes[t&bucketBits]++
	}
	return max(smallestClass, 1<<bits.Len(slices.Max(sizes[:])-1))
}

// walk goes from the parked bucket to the token in it for which the client has an
// entry, with those bits set. It parks zero if there is none.
func (s *sticky) walk(kind listID, with token) []ruleset.Rule {
	step := ruleset.Join(s.followLink(kind), ruleset.In(s.entry(with), ruleset.Is, &s.tokens.Set), ruleset.Return)
	rules := append([]ruleset.Rule{s.keepBucket()}, slices.Repeat([]ruleset.Rule{step}, s.steps())...)
	return append(rules, s.park(0))
}

func (s *sticky) returnIfParked() ruleset.Rule {
	return ruleset.Join(ruleset.Equals(s.layout.ip.Destination, ruleset.IsNot, s.layout.addr(0)), ruleset.Return)
}

// draw parks the token of a slot, and returns, unless the slot is empty.
func (s *sticky) draw(slot ruleset.Value) ruleset.Rule {
	return ruleset.Join(s.layout.ip.ReaddressBy(s.key(0).With(slot), &s.slots.Set), ruleset.Return)
}

func (s *sticky) drawRules() (rules []ruleset.Rule) {
	if s.list.scheduler == model.RoundRobin {
		try := []ruleset.Rule{ruleset.Jump(s.list.turnChain().Name), s.returnIfParked()}
		rules = append([]ruleset.Rule{s.park(0)}, slices.Repeat(try, s.list.turnTries())...)
	}
	for _, d := range s.list.draws() {
		rules = append(rules, s.draw(s.list.value(d, s.layout.ip.Source)))
	}
	return rules
}

func (s *sticky) elements(set *Set, yield func(ruleset.Element)) {
	addr := s.layout.addr
	switch set {
	case s.slots:
		for slot, i := range s.list.slots() {
			key := s.keyBytes(0).Number(slot)
			yield(element(key, key.Addr(addr(s.memberTokens()[i]))))
		}
	case s.links:
		s.linkElements(yield)
	case s.members:
		for i, e := range s.list.endpoints {
			key := s.keyBytes(byToken).Addr(addr(s.memberTokens()[i]))
			if s.mayBeFrontend(i) {
				key = s.keyBytes(byOwnAddress).Addr(e.Addr())
			}
			yield(element(key, key.Addr(e.Addr()).Port(e.Port())))
		}
	}
}

func (s *sticky) linkElements(yield func(ruleset.Element)) {
	addr, endpoints := s.layout.addr, s.list.endpoints
	var last [nextPod + 1][bucketBits + 1]token
	link := func(kind listID, t token) {
		previous := &last[kind][t&bucketBits]
		key := s.keyBytes(kind).Addr(addr(max(*previous, t&bucketBits)))
		yield(element(key, key.Addr(addr(t))))
		*previous = t
	}
	for i, t := range s.memberTokens() {
		link(nextEndpoint, t)
		own := endpoints[i].Addr()
		if (i == 0 || endpoints[i-1].Addr() != own) && (i+1 == len(endpoints) || endpoints[i+1].Addr() != own) {
			link(nextPod, t)
		}
		if s.mayBeFrontend(i) {
			key := s.keyBytes(ownAddress).Addr(addr(t))
			yield(element(key, key.Addr(own)))
		}
	}
	if s.variant == "" {
		return
	}
	for _, kind := range []listID{onListTrail, onPodTrail} {
		t := s.trail(kind)
		for bucket, lastToken := range last[nextEndpoint] {
			if bucket == 0 || lastToken != 0 {
				key := s.keyBytes(kind).Addr(addr(token(bucket)))
				yield(element(key, key.Addr(addr(t|token(bucket)))))
			}
		}
	}
}

// mayBeFrontend reports whether an endpoint has the number of the Service's port
// or of its NodePort. Of one address it holds for one endpoint at most.
func (s *sticky) mayBeFrontend(i int) bool {
	port, e := s.list.claim.Port, s.list.endpoints[i]
	if e.Port() == port.Port {
		return true
	}
	return e.Port() == port.NodePort && !model.Contains(s.list.endpoints, netip.AddrPortFrom(e.Addr(), port.Port))
}
