package sensor

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// complaintLife is how long the kernel keeps a complaint. One that goes on is then made anew.
	complaintLife = time.Second
	// Memory is how long the kernel remembers an answer.
	Memory = 2 * time.Minute
	// Quiet is how long a UDP endpoint must have answered nobody, for a datagram to count as a complaint.
	Quiet = 500 * time.Millisecond

	// HoldFor is how long refusals are held back. It ends before the SYN that every client repeats at 3 s.
	HoldFor = 2500 * time.Millisecond
	// holdAgainAfter is how long refusals must have stopped, for the next ones to be held back too.
	holdAgainAfter = 10 * time.Second

	// afterNAT is the priority of the hooks. A packet that a network policy drops here never gets so far.
	afterNAT = 110
	// large, as a multiple of 65,536, makes the kernel start with a small hash table.
	large, small = 1 << 16, 1 << 10
)

// content is what a table holds, apart from elements.
type content struct {
	sets   []*ruleset.Set
	chains []ruleset.Chain // each after those that it leads to
}

func (c *content) set(name string, capacity uint32, key ...ruleset.Value) *ruleset.Set {
	set := &ruleset.Set{Name: name, Key: key, Capacity: capacity}
	if capacity == small {
		set.CollectEvery = complaintLife
	}
	c.sets = append(c.sets, set)
	return set
}

func (c *content) chain(name string, hook ruleset.Hook, rules ...ruleset.Rule) string {
	c.chains = append(c.chains, ruleset.Chain{Name: name, Hook: hook, Rules: func() []ruleset.Rule { return rules }})
	return name
}

// replace returns a Batch that makes the table anew, whether it exists or not.
func (c *content) replace(table kernel.Table) *kernel.Batch {
	b := removal(table)
	b.AddTable()
	for _, set := range c.sets {
		b.AddSet(set)
	}
	for _, chain := range c.chains {
		b.AddChain(chain.Name, chain.Hook)
		b.SetRules(chain.Name, chain.Rules())
	}
	return b
}

func removal(table kernel.Table) *kernel.Batch {
	b := kernel.NewBatch(table)
	b.AddTable()
	b.DeleteTable()
	return b
}

// layout is the table that watches the first packets of connections. A client is an
// address as the endpoint sees it, so all that are masqueraded count as the node.
type layout struct {
	content
	ip ruleset.IP

	// Packets fill these. The first has endpoints, and the others a client with each.
	answers, clients, complaints, refusals *ruleset.Set
	// Refusals are held back only for these frontends, and only while the lease lasts.
	addresses, nodePorts, lease *ruleset.Set
	windows                     []window
}

// window bounds how long refusals with one key are held back.
type window struct{ known, open *ruleset.Set }

func newLayout(family ipfamily.Family) *layout {
	l := &layout{ip: ruleset.For(family)}
	original, reply := l.ip.Ends(ruleset.Original), l.ip.Ends(ruleset.Reply)
	endpoint := ruleset.Tuple{reply.Source, ruleset.FlowProtocol, reply.SourcePort}
	pair := endpoint.With(reply.Destination)
	connection := ruleset.Tuple{original.Source, original.SourcePort, original.Destination}

	l.answers, l.clients = l.set("answers", large, endpoint...), l.set("answered-clients", large, pair...)
	l.complaints, l.refusals = l.set("complaints", small, pair...), l.set("refusals", small, pair...)
	l.addresses = l.set("retried-ips", 0, original.Destination, original.DestinationPort)
	l.nodePorts = l.set("retried-nodeports", 0, ruleset.FlowProtocol, original.DestinationPort)
	l.lease = l.set("lease", large, ruleset.FlowProtocol)
	// The first window ends the wait of a connection that meets one refusing endpoint after
	// another. The second lets a client that is always refused know at once.
	l.windows = []window{
		{l.set("refused-connections", large, connection...), l.set("held-connections", large, connection...)},
		{l.set("refused-clients", large, pair...), l.set("held-clients", large, pair...)},
	}

	rules := []ruleset.Rule{
		ruleset.Join(ruleset.Unchanged, ruleset.Accept),
		ruleset.Join(ruleset.Flags(ruleset.SYN|ruleset.RST, 0), ruleset.Accept),
		ruleset.Join(udp, ruleset.Goto(l.datagrams())),
		ruleset.Join(tcp, ruleset.Goto(l.handshakes())),
		ruleset.Join(ruleset.OfProtocol(l.ip.ICMP()), ruleset.Reply.Flows(), ruleset.Goto(l.errors())),
	}
	// A packet passes one of these hooks, unless the node sends it to itself.
	l.chain("postrouting", ruleset.Hook{Type: "filter", Number: unix.NF_INET_POST_ROUTING, Priority: afterNAT},
		rules...)
	l.chain("input", ruleset.Hook{Type: "filter", Number: unix.NF_INET_LOCAL_IN, Priority: afterNAT},
		append([]ruleset.Rule{rules[0], ruleset.Join(ruleset.ArrivedOn(ruleset.Is, "lo"), ruleset.Accept)},
			rules[1:]...)...)
	return l
}

var (
	tcp, udp = ruleset.OfProtocol(unix.IPPROTO_TCP), ruleset.OfProtocol(unix.IPPROTO_UDP)
	noHook   ruleset.Hook
)

func member(set *ruleset.Set, op ruleset.Op) ruleset.Rule { return ruleset.In(set.Key, op, set) }

// answerLife is how long the set of answers keeps one.
func answerLife(protocol model.Protocol) time.Duration {
	if protocol == model.UDP {
		return Quiet
	}
	return Memory
}

// noteAnswer returns the rule for an endpoint's answer. A full set of clients does not stop the first note.
func (l *layout) noteAnswer(match ruleset.Rule, protocol model.Protocol) ruleset.Rule {
	return ruleset.Join(match, ruleset.Reply.Flows(), ruleset.Refresh(l.answers, answerLife(protocol)),
		ruleset.Refresh(l.clients, Memory), ruleset.Accept)
}

// datagrams hears only of clients that the endpoint used to answer: much UDP never gets an answer.
func (l *layout) datagrams() string {
	return l.chain("datagrams", noHook,
		l.noteAnswer(udp, model.UDP),
		ruleset.Join(udp, member(l.answers, ruleset.IsNot), ruleset.Original.Flows(), member(l.clients, ruleset.Is),
			ruleset.Note(l.complaints, complaintLife)))
}

func (l *layout) handshakes() string {
	const mask = ruleset.SYN | ruleset.RST | ruleset.ACK
	return l.chain("handshakes", noHook,
		l.noteAnswer(ruleset.Flags(mask, ruleset.SYN|ruleset.ACK), model.TCP),
		// A connection is confirmed once its first packet has passed, so this is a repeated SYN.
		ruleset.Join(ruleset.Flags(mask, ruleset.SYN), ruleset.Confirmed, ruleset.Unreplied,
			ruleset.Note(l.complaints, complaintLife)),
		// A reset in answer to a SYN ends the entry. If it is dropped, the next SYN draws an endpoint again.
		ruleset.Join(ruleset.Flags(mask, ruleset.RST|ruleset.ACK), ruleset.Reply.Flows(), ruleset.Dying,
			ruleset.Goto(l.refused("tcp-refusals", tcp))))
}

func (l *layout) errors() string {
	refused := ruleset.Goto(l.refused("icmp-refusals", ruleset.OfProtocol(l.ip.ICMP())))
	network, host, port := l.ip.Unreachable()
	return l.chain("errors", noHook,
		ruleset.Join(ruleset.OfFlowProtocol(ruleset.Is, unix.IPPROTO_TCP), ruleset.Replied, ruleset.Accept),
		ruleset.Join(network, refused), ruleset.Join(host, refused),
		// Before it is confirmed, this is the answer of the node's own firewall.
		ruleset.Join(port, ruleset.Confirmed, refused))
}

// refused returns the chain for a packet that would end a connect.
func (l *layout) refused(name string, protocol ruleset.Rule) string {
	var hold []ruleset.Rule
	for _, w := range l.windows {
		hold = append(hold,
			ruleset.Join(protocol, member(w.known, ruleset.IsNot), ruleset.Note(w.known, holdAgainAfter),
				ruleset.Note(w.open, HoldFor)),
			ruleset.Join(protocol, ruleset.Refresh(w.known, holdAgainAfter)),
			ruleset.Join(protocol, member(w.open, ruleset.IsNot), ruleset.Accept))
	}
	holding := ruleset.Goto(l.chain("hold-"+name, noHook, append(hold, ruleset.Drop)...))
	return l.chain(name, noHook,
		ruleset.Join(protocol, ruleset.Note(l.refusals, complaintLife), ruleset.Note(l.complaints, complaintLife)),
		ruleset.Join(member(l.lease, ruleset.IsNot), ruleset.Accept),
		ruleset.Join(protocol, member(l.addresses, ruleset.Is), holding),
		ruleset.Join(protocol, member(l.nodePorts, ruleset.Is), ruleset.FromNode, holding))
}

// leaseKey is the one element of the lease. Only TCP repeats a packet by itself.
const leaseKey = string(rune(unix.IPPROTO_TCP))

func endpointKey(e Endpoint) ruleset.Bytes {
	return ruleset.Bytes{}.Addr(e.Addr()).Protocol(uint8(e.Protocol)).Port(e.Port())
}

func pairKey(e Endpoint, client netip.Addr) string { return string(endpointKey(e).Addr(client)) }

// parsePair is the inverse of pairKey.
func (l *layout) parsePair(key string) (e Endpoint, client netip.Addr) {
	endpoint := l.answers.Key.Parse(key)
	return Endpoint{model.Protocol(endpoint.Protocol), netip.AddrPortFrom(endpoint.Addr, endpoint.Port)},
		l.clients.Key.Parse(key).Addr
}

// element returns a frontend's element, and its set.
func (l *layout) element(f plan.Frontend) (*ruleset.Set, ruleset.Element) {
	if !f.Addr.IsValid() {
		return l.nodePorts, ruleset.Element{Key: string(ruleset.Bytes{}.Protocol(uint8(f.Protocol)).Port(f.Port))}
	}
	return l.addresses, ruleset.Element{Key: string(ruleset.Bytes{}.Addr(f.Addr).Port(f.Port))}
}
