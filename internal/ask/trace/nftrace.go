package trace

import (
	"context"
	"errors"
	"slices"

	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/ask/result"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/host/tap"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/iptrestore"
)

// The verdicts of netfilter that end a packet's way through the rules.
const verdictDrop, verdictQueue, verdictMask = 0, 3, 0xff

// place is a rule of nf_tables, or with the handle 0 a chain's policy.
type place struct {
	table  nfnetlink.Table
	chain  string
	handle uint64
}

// A step is a traced packet's meeting with a rule or a policy.
type step struct {
	place
	// flow is as the packet was when it entered the base chain.
	flow tap.Flow
	// ours is set for the trace's own table.
	ours            bool
	dropped, queued bool
}

// tracer reads the steps of the packets that its table marks, in every table of
// nf_tables. Those of iptables-nft are among them.
type tracer struct {
	table  *table
	socket nfnetlink.Conn
	buffer [8 << 10]byte
	// flows has the packets by their ids. Only the first step in each base chain comes with headers.
	flows map[uint32]tap.Flow
}

func startTracer(s *scope) (*tracer, error) {
	t := &tracer{flows: map[uint32]tap.Flow{}}
	err := t.socket.Subscribe(8<<20, unix.NFNLGRP_NFTRACE)
	if err == nil {
		t.table, err = addTable(s)
	}
	if err != nil {
		return nil, errors.Join(err, t.socket.Close())
	}
	return t, nil
}

// Close removes the table, and ends a read that waits.
func (t *tracer) Close() error { return errors.Join(t.table.owner.Close(), t.socket.Close()) }

func (t *tracer) read() (step, error) {
	const keptFlows = 1 << 12
	for {
		m, err := t.socket.Read(t.buffer[:])
		if errors.Is(err, unix.ENOBUFS) || errors.Is(err, unix.EBADMSG) {
			return step{}, errMissed
		} else if err != nil {
			return step{}, err
		}
		id := m.Uint32(unix.NFTA_TRACE_ID)
		if p, ok := packetOf(m.Attrs); ok {
			if len(t.flows) >= keptFlows {
				clear(t.flows)
			}
			t.flows[id] = p.Flow
		}
		table := nfnetlink.Table{Protocol: m.Protocol, Name: m.Name(unix.NFTA_TRACE_TABLE)}
		s := step{
			place: place{table, m.Name(unix.NFTA_TRACE_CHAIN), m.Uint64(unix.NFTA_TRACE_RULE_HANDLE)},
			flow:  t.flows[id], ours: table == t.table.Table,
		}
		verdict := m.Get(unix.NFTA_TRACE_VERDICT).Uint32(unix.NFTA_VERDICT_CODE)
		switch m.Uint32(unix.NFTA_TRACE_TYPE) {
		case unix.NFT_TRACETYPE_POLICY:
			s.handle, verdict = 0, m.Uint32(unix.NFTA_TRACE_POLICY)
		case unix.NFT_TRACETYPE_RETURN:
			continue
		}
		s.dropped, s.queued = verdict&verdictMask == verdictDrop, verdict&verdictMask == verdictQueue
		return s, nil
	}
}

func packetOf(a nfnetlink.Attrs) (tap.Packet, bool) {
	return tap.Parse(slices.Concat(a.Get(unix.NFTA_TRACE_NETWORK_HEADER), a.Get(unix.NFTA_TRACE_TRANSPORT_HEADER)))
}

// ruleBook looks places up in the kernel, each once. What it cannot read it leaves out.
type ruleBook map[place]knownRule

type knownRule struct {
	result.TraceRule
	untracks bool
}

var (
	iptablesTables = []string{"filter", "mangle", "nat", "raw", "security"}
	familyNames    = map[uint8]string{
		unix.NFPROTO_INET: "inet", unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6",
		unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev",
	}
)

func (b ruleBook) lookUp(ctx context.Context, family ipfamily.Family, p place) knownRule {
	if known, found := b[p]; found {
		return known
	}
	r := knownRule{TraceRule: result.TraceRule{
		Backend: "nftables", Table: familyNames[p.table.Protocol] + " " + p.table.Name, Chain: p.chain,
		Policy: p.handle == 0, Handle: p.handle,
	}}
	rules, _ := nfnetlink.Execute(
		p.table.Request(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, nfnetlink.String(unix.NFTA_RULE_CHAIN, p.chain)))
	for i, rule := range rules {
		if rule.Uint64(unix.NFTA_RULE_HANDLE) == p.handle {
			r.Index, r.untracks = i+1, untracks(rule.Get(unix.NFTA_RULE_EXPRESSIONS))
			r.Text, _ = userdata.GetString(rule.Get(unix.NFTA_RULE_USERDATA), userdata.TypeComment)
		}
	}
	if p.table.Protocol == nfnetlink.Protocol(family) && slices.Contains(iptablesTables, p.table.Name) {
		r.TraceRule = asIPTables(ctx, family, p, r.TraceRule)
	}
	b[p] = r
	return r
}

// asIPTables spells a rule as iptables-nft does, if that can list its chain.
func asIPTables(ctx context.Context, family ipfamily.Family, p place, r result.TraceRule) result.TraceRule {
	kernel, err := iptrestore.Open(ctx, iptrestore.NFT, family)
	if err != nil {
		return r
	}
	chains, _ := kernel.Rules(ctx, p.table.Name, p.chain)
	rules, listed := chains[p.chain]
	if !listed || r.Index > len(rules) {
		return r
	}
	r.Backend, r.Table, r.Handle = backendName(iptrestore.NFT), p.table.Name, 0
	if r.Index > 0 {
		r.Text = rules[r.Index-1]
	}
	return r
}

// untracks takes any CT target for one with --notrack. It is asked only about the rules that an untracked packet met.
func untracks(expressions nfnetlink.Attrs) bool {
	for _, x := range expressions.All() {
		kind, target := x.Name(unix.NFTA_EXPR_NAME), x.Get(unix.NFTA_EXPR_DATA).Name(unix.NFTA_TARGET_NAME)
		if kind == "notrack" || kind == "target" && (target == "CT" || target == "NOTRACK") {
			return true
		}
	}
	return false
}
