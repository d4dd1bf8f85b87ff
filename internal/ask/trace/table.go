package trace

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/host/tap"
)

const (
	// tableOwner is NFT_TABLE_F_OWNER, of Linux 5.12. The kernel deletes such a table when its maker's socket closes.
	tableOwner = 2
	// earliest comes before any other program's chain, and afterConntrack between conntrack and mangle.
	earliest, afterConntrack = -1000, -199
	// tracedPerSecond and tracedBurst bound the kernel's work, which is a message for each rule that a packet matches.
	tracedPerSecond, tracedBurst = 50, 500

	// A packet's trace begins in markChain. It matches a rule in untrackedChain if it is untracked.
	markChain, untrackedChain = "mark", "untracked"
)

// table is a table of nf_tables that has the kernel trace the first packets of
// the connections in scope, and the first answers. It accepts every packet.
type table struct {
	nfnetlink.Table
	owner nfnetlink.Conn

	batch    nfnetlink.Encoder
	messages uint32
	err      error
}

// addTable fails on a kernel that cannot remove the table by itself.
func addTable(s *scope) (*table, error) {
	t := &table{Table: nfnetlink.TableOf(s.family, "sluice-trace-"+rand.Text()[:8])}
	t.message(unix.NFT_MSG_NEWTABLE, func() { t.batch.Uint32(unix.NFTA_TABLE_FLAGS, tableOwner) })
	t.addRules(s)
	_, err := t.owner.MakeRoom(2*len(t.batch) + 64<<10)
	if err == nil && t.err == nil {
		err = t.owner.Transact([][]byte{t.batch}, true)
	}
	if err := errors.Join(t.err, err); err != nil {
		return nil, errors.Join(err, t.owner.Close())
	}
	return t, nil
}

func (t *table) addRules(s *scope) {
	const requests, answers = "requests", "answers"
	h := headerOf(s.family)
	network := func(offset uint32) expr.Any {
		return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: h.addressSize}
	}
	transport := func(offset, size uint32) expr.Any {
		return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
	}
	tracked := func(key expr.CtKey) expr.Any { return &expr.Ct{Register: 1, Key: key} }

	t.chain(markChain, nil)
	t.rule(markChain, []expr.Any{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: tracedPerSecond, Unit: expr.LimitTimeSecond, Burst: tracedBurst},
		&expr.Immediate{Register: 1, Data: []byte{1}},
		&expr.Meta{Key: expr.MetaKeyNFTRACE, SourceRegister: true, Register: 1},
	})
	t.chain(requests, nil)
	t.chain(answers, nil)
	for d := range s.destinations {
		addr, port := d.address.Addr().AsSlice(), binary.BigEndian.AppendUint16(nil, d.address.Port())
		opens := is(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, d.protocol)
		if d.protocol == unix.IPPROTO_TCP {
			opens = append(opens, has(transport(13, 1), tap.SYN)...)
		}
		t.rule(requests, opens, is(network(h.source+h.addressSize), addr...), is(transport(2, 2), port...),
			goTo(markChain))
		t.rule(answers, opens, is(tracked(expr.CtKeyDIRECTION), 1), is(tracked(expr.CtKeyDST), addr...),
			is(tracked(expr.CtKeyPROTODST), port...), goTo(markChain))
	}

	// The node's own connections may have any of its addresses, and are the only ones on their hooks.
	entry, exit := uint32(unix.NF_INET_LOCAL_OUT), uint32(unix.NF_INET_LOCAL_IN)
	var fromClient, toClient []expr.Any
	if !s.fromNode {
		client := s.clients[0].AsSlice()
		entry, exit = unix.NF_INET_PRE_ROUTING, unix.NF_INET_FORWARD
		fromClient, toClient = is(network(h.source), client...), is(network(h.source+h.addressSize), client...)
	}
	t.chain("entry", &hook{entry, earliest})
	t.rule("entry", fromClient, goTo(requests))
	t.chain("exit", &hook{exit, earliest})
	t.rule("exit", toClient, goTo(answers))
	t.chain(untrackedChain, &hook{entry, afterConntrack})
	t.rule(untrackedChain, fromClient,
		has(tracked(expr.CtKeySTATE), binary.NativeEndian.AppendUint32(nil, expr.CtStateBitUNTRACKED)...))
}

// is matches if a load gives a value.
func is(load expr.Any, value ...byte) []expr.Any {
	return []expr.Any{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

// has matches if a load gives a value with all of these bits.
func has(load expr.Any, bits ...byte) []expr.Any {
	return append([]expr.Any{load}, is(&expr.Bitwise{
		SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits)),
	}, bits...)...)
}

func goTo(chain string) []expr.Any {
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}}
}

type hook struct {
	number   uint32
	priority int32
}

func (t *table) message(operation uint16, attributes func()) {
	t.messages++
	t.batch.Message(operation, unix.NLM_F_CREATE|unix.NLM_F_APPEND, t.messages, t.Protocol, func() {
		t.batch.Name(unix.NFTA_TABLE_NAME, t.Name)
		attributes()
	})
}

func (t *table) chain(name string, on *hook) {
	t.message(unix.NFT_MSG_NEWCHAIN, func() {
		t.batch.Name(unix.NFTA_CHAIN_NAME, name)
		if on != nil {
			t.batch.Name(unix.NFTA_CHAIN_TYPE, "filter")
			t.batch.Nested(unix.NFTA_CHAIN_HOOK, func() {
				t.batch.Uint32(unix.NFTA_HOOK_HOOKNUM, on.number)
				t.batch.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(on.priority))
			})
		}
	})
}

func (t *table) rule(chain string, parts ...[]expr.Any) {
	t.message(unix.NFT_MSG_NEWRULE, func() {
		t.batch.Name(unix.NFTA_RULE_CHAIN, chain)
		t.batch.Nested(unix.NFTA_RULE_EXPRESSIONS, func() {
			for _, x := range slices.Concat(parts...) {
				encoded, err := expr.Marshal(t.Protocol, x)
				t.err = errors.Join(t.err, err)
				t.batch.Bytes(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, string(encoded))
			}
		})
	})
}
