package trace

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/dataplane/iptables/rules"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// Chains looks a chain's rules up.
type Chains func(iptrestore.Chain) ([]string, bool)

// Packet is the first packet of a connection. An unset address is one that no
// rule names.
type Packet struct {
	Source, Destination netip.Addr
	Protocol            model.Protocol
	Port                uint16
	Interface           string // that it came in on
	FromNode, ToNode    bool
	// OneClient has a source hash applied to Source. Otherwise that stands for many
	// clients like it, and each endpoint gets its share of them.
	OneClient bool
}

// Result is what becomes of many such packets.
type Result struct {
	// Endpoints are where they are sent, in the order of the rules.
	Endpoints []Endpoint
	// Untranslated is the share that no DNAT rule takes, and Verdict its fate
	// in the filter table: REJECT, DROP, ACCEPT, or "" if no rule decides.
	Untranslated float64
	Verdict      string
	// Path has the rules that match, without those in built-in chains.
	Path []Step
}

// Endpoint is one destination of a Result.
type Endpoint struct {
	Address    netip.AddrPort
	Share      float64
	Masquerade bool
}

// Step is a rule on a packet's path. Index counts from 1.
type Step struct {
	Chain iptrestore.Chain
	Index int
	Rule  string
}

// maxDepth is the number of chains that nft allows on a path.
const maxDepth = 15

// Follow sends p through the jumps and chains. It fails on a rule that it cannot
// model, on a jump to nowhere, and on a path that nft would refuse.
func Follow(chains Chains, jumps []iptrestore.Jump, p Packet) (Result, error) {
	w := walker{chains: chains, packet: p, seen: map[Step]bool{}, endpoints: map[Endpoint]int{}}
	natHook, filterHooks := "PREROUTING", []string{"FORWARD"}
	switch {
	case p.FromNode && p.ToNode:
		natHook, filterHooks = "OUTPUT", []string{"OUTPUT", "INPUT"}
	case p.FromNode:
		natHook, filterHooks = "OUTPUT", []string{"OUTPUT"}
	case p.ToNode:
		filterHooks = []string{"INPUT"}
	}
	left := w.hook(jumps, iptrestore.Chain{Table: rules.NAT, Name: natHook}, traffic{unmarked: 1})
	w.result.Untranslated = left.total()
	w.hairpin()
	for _, hook := range filterHooks {
		left = w.hook(jumps, iptrestore.Chain{Table: rules.Filter, Name: hook}, left)
	}
	return w.result, w.err
}

// hairpin applies the rule in POSTROUTING for an endpoint that is its own client.
func (w *walker) hairpin() {
	chain := iptrestore.Chain{Table: rules.NAT, Name: rules.Postrouting}
	for i, e := range w.result.Endpoints {
		if e.Address.Addr() != w.packet.Source || w.packet.FromNode || e.Masquerade {
			continue
		}
		texts, _ := w.chains(chain)
		match := rules.HairpinMatch(ipfamily.Of(w.packet.Source))
		if at := slices.IndexFunc(texts, func(text string) bool { return strings.Contains(text, match) }); at >= 0 {
			w.result.Endpoints[i].Masquerade = true
			w.pass(Step{chain, at + 1, texts[at]})
		}
	}
}

// pass adds a rule to the path, once.
func (w *walker) pass(step Step) {
	if !w.seen[step] {
		w.seen[step], w.result.Path = true, append(w.result.Path, step)
	}
}

// traffic is the share of packets at some point, by their masquerade mark.
type traffic struct{ unmarked, marked float64 }

func (t traffic) total() float64 { return t.unmarked + t.marked }
func (t traffic) plus(u traffic) traffic {
	return traffic{t.unmarked + u.unmarked, t.marked + u.marked}
}
func (t traffic) times(f float64) traffic { return traffic{t.unmarked * f, t.marked * f} }

type walker struct {
	chains    Chains
	packet    Packet
	result    Result
	seen      map[Step]bool
	endpoints map[Endpoint]int // index in the result, by address and mark
	won       float64          // the share that the last draw has labelled
	err       error
}

func (w *walker) hook(jumps []iptrestore.Jump, hook iptrestore.Chain, t traffic) traffic {
	var texts []string
	for _, j := range slices.Backward(jumps) { // Each was inserted first.
		if j.From == hook {
			texts = append(texts, j.Rule)
		}
	}
	return w.walk(hook, texts, t, 0)
}

// walk returns the traffic that leaves a chain without a verdict.
func (w *walker) walk(chain iptrestore.Chain, texts []string, t traffic, depth int) traffic {
	var returned traffic
	for i, text := range texts {
		if t.total() == 0 || w.err != nil {
			break
		}
		var r rule
		r, w.err = parse(text)
		if w.err != nil || !r.matches(w.packet) {
			continue
		}
		hit := t.times(w.share(r))
		if r.needsMark != nil && *r.needsMark {
			hit.unmarked = 0
		} else if r.needsMark != nil {
			hit.marked = 0
		}
		if hit.total() == 0 {
			continue
		}
		if depth > 0 {
			w.pass(Step{chain, i + 1, text})
		}
		t = t.plus(hit.times(-1))
		if r.target == "RETURN" {
			returned = returned.plus(hit)
		} else {
			t = t.plus(w.act(chain.Table, r, hit, depth))
		}
	}
	return t.plus(returned)
}

// act carries out a rule's target, and returns the traffic that goes on.
func (w *walker) act(table string, r rule, t traffic, depth int) traffic {
	switch r.target {
	case "", "SET":
		return t
	case "MARK":
		if r.setsMark {
			return traffic{marked: t.total()}
		}
		return traffic{unmarked: t.marked, marked: t.unmarked}
	case "DNAT":
		w.deliver(Endpoint{Address: r.endpoint}, t.unmarked)
		w.deliver(Endpoint{Address: r.endpoint, Masquerade: true}, t.marked)
		return traffic{}
	case "ACCEPT", "DROP", "REJECT":
		w.result.Verdict = r.target
		return traffic{}
	}
	next := iptrestore.Chain{Table: table, Name: r.target}
	texts, exists := w.chains(next)
	switch {
	case !exists && depth > 0: // A built-in chain may lead to another program's.
		w.err = fmt.Errorf("a rule jumps to %v, which does not exist", next)
	case depth == maxDepth:
		w.err = fmt.Errorf("the path to %v is over %d chains long", next, maxDepth)
	}
	return w.walk(next, texts, t, depth+1)
}

func (w *walker) deliver(e Endpoint, share float64) {
	if share == 0 {
		return
	}
	i, known := w.endpoints[e]
	if !known {
		i = len(w.result.Endpoints)
		w.endpoints[e], w.result.Endpoints = i, append(w.result.Endpoints, e)
	}
	w.result.Endpoints[i].Share += share
}
