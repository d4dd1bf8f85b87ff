package layout

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
)

// Memory says where a Service's clients are remembered.
//
// It is in sets that packets fill. Maps would be simpler, but a rule cannot
// replace a map's value, and nft 1.0.6 cannot list such a rule as JSON. A set only
// answers yes or no, so a client's token takes three entries, which rules find
// by trying: one for each digit of its bucket, and one for the token itself.
//
// A client has such a trail for each list that it uses, which keeps it on its
// endpoint. One more, for the Service, gives it the same pod on other ports.
type Memory struct {
	*clientShard
	layout  *Layout
	service *model.Resolved
	seed    uint32
	timeout time.Duration
}

// clientShard has sets of a client's address and one more value.
type clientShard struct {
	number int
	// High has a trail with the bucket's high digit. A client without that entry is a new one.
	High   *Set
	low    *Set // a trail with the whole bucket
	tokens *Set
	// lists has the endpoints of the ports whose chains are shared.
	lists *listShard
}

// trail tells apart a client's buckets in one shard. Its bucketBits are zero.
type trail = token

// MemoryOf returns the Memory of a Service with affinity.
func (l *Layout) MemoryOf(r *model.Resolved) Memory {
	sum := sha256.Sum256([]byte(r.Service.Name.String()))
	return Memory{
		clientShard: &l.clients[int(sum[4])%clientShards], layout: l, service: r, seed: binary.BigEndian.Uint32(sum[:]),
		timeout: time.Duration(r.Service.AffinitySeconds) * time.Second,
	}
}

func (m Memory) podTrail() trail { return trail(m.seed) &^ bucketBits }

func (m Memory) listTrail(port *model.Port, s scope) trail {
	name := m.service.Service.Name.String() + "/" + port.Name + "/" + port.Protocol.String() + "/" + string(s)
	sum := sha256.Sum256([]byte(name))
	return trail(binary.BigEndian.Uint32(sum[:])) &^ bucketBits
}

func (m Memory) listTokens(port *model.Port, s scope) []token {
	return tokensOf(s.of(port), m.seed, uint32(m.listTrail(port, s)>>8))
}

// Timeouts returns a function for the time-out that applies to a key in the High set
// of these Memories. That is zero for a key of another Service.
func Timeouts(memories []Memory) func(key string) time.Duration {
	timeouts := map[trail]time.Duration{}
	for _, m := range memories {
		timeouts[m.podTrail()] = m.timeout
		for i := range m.service.Ports {
			port := &m.service.Ports[i]
			timeouts[m.listTrail(port, clusterScope)], timeouts[m.listTrail(port, localScope)] = m.timeout, m.timeout
		}
	}
	return func(key string) time.Duration {
		if len(key) < 4 {
			return 0
		}
		return timeouts[trail(binary.BigEndian.Uint32([]byte(key[len(key)-4:])))&^bucketBits]
	}
}

// Pinner yields the keys that keep a client on an endpoint, with their sets. It
// yields none for an endpoint that its port does not use.
type Pinner func(client netip.Addr, e netip.AddrPort, yield func(*Set, string))

// Pinner returns that of one of the Service's ports.
func (m Memory) Pinner(port *model.Port) Pinner {
	type pin struct {
		trail trail
		token token
	}
	pins := map[netip.AddrPort][]pin{}
	for _, s := range scopesOf(m.service, port) {
		own := m.listTrail(port, s)
		for i, t := range m.listTokens(port, s) {
			e := s.of(port)[i]
			pins[e] = append(pins[e], pin{own, t}, pin{m.podTrail(), t | portBits})
		}
	}
	return func(client netip.Addr, e netip.AddrPort, yield func(*Set, string)) {
		key := func(t token) string { return string(ruleset.Bytes{}.Addr(client).Addr(m.layout.addr(t))) }
		for _, p := range pins[e] {
			yield(m.High, key(p.trail|p.token&bucketBits|lowDigit))
			yield(m.low, key(p.trail|p.token&bucketBits))
			yield(m.tokens, key(p.token))
		}
	}
}

// The orders in which digits are tried. A trail that was just forgotten lasts a
// moment longer, beside the new one. One of the two orders finds the new one.
const (
	rising  = "rising"
	falling = "falling"
)

// The chains that all Services of a shard share. A packet enters them with a
// trail parked in its destination. Those that find add a bucket to it, if the client has one.
func (m Memory) findChain(order string) string { return m.chainName("find-" + order) }
func (m Memory) forgetChain() string           { return m.chainName("forget") }

func (m Memory) chainName(role string) string {
	return ownPrefix + "clients-" + strconv.Itoa(m.number) + "/" + role
}

func (m Memory) sharedChains() (chains []ruleset.Chain) {
	ip := m.layout.ip
	for _, order := range []string{rising, falling} {
		high := m.chainName("digit-" + order)
		chains = append(chains,
			ruleset.Chain{Name: high, Rules: func() []ruleset.Rule { return m.tryDigits(order, m.High, 4) }},
			ruleset.Chain{Name: m.findChain(order), Rules: func() []ruleset.Rule {
				digit := ruleset.Masked(ip.Destination, m.layout.addr(highDigit))
				unknown := ruleset.Join(ruleset.Equals(digit, ruleset.Is, m.layout.addr(0)), ruleset.Return)
				return append([]ruleset.Rule{ruleset.Jump(high), unknown}, m.tryDigits(order, m.low, 0)...)
			}})
	}
	return append(chains, ruleset.Chain{Name: m.forgetChain(), Rules: func() []ruleset.Rule {
		return []ruleset.Rule{
			ruleset.Jump(m.findChain(rising)),
			ruleset.Forget(&m.High.Set, m.entry(lowDigit)), ruleset.Forget(&m.low.Set, m.entry(0)),
		}
	}})
}

// tryDigits adds the first digit for which the client has an entry to what is parked.
func (m Memory) tryDigits(order string, set *Set, shift int) (rules []ruleset.Rule) {
	for i := range token(digitValues) {
		digit := (1 + i) << shift
		if order == falling {
			digit = (digitValues - i) << shift
		}
		known := ruleset.In(m.entry(digit|(1<<shift-1)), ruleset.Is, &set.Set)
		rules = append(rules, ruleset.Join(known, m.layout.ip.Readdress(m.parkedWith(digit)), ruleset.Return))
	}
	return rules
}

func (m Memory) parkedWith(bits token) ruleset.Value {
	if bits == 0 {
		return m.layout.ip.Destination
	}
	return ruleset.WithBits(m.layout.ip.Destination, m.layout.addr(bits))
}

// entry is the key of the client and of what is parked, with more bits set.
func (m Memory) entry(bits token) ruleset.Tuple {
	return ruleset.Tuple{m.layout.ip.Source, m.parkedWith(bits)}
}

func (m Memory) remember(set *Set, bits token) ruleset.Rule {
	return ruleset.Remember(&set.Set, m.entry(bits), m.timeout)
}
