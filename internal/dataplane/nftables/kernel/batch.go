// Package kernel writes and reads nftables tables over netlink.
//
// github.com/google/nftables encodes the expressions of rules. Its connection is
// not used: it asks for an acknowledgement and an echo of every message, which
// overflow the socket of a user namespace, cannot cut a batch to that socket's
// size or abort one, and allocates about twenty times for each element.
package kernel

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

type encoder = nfnetlink.Encoder

// Table names a table.
type Table struct {
	Family ipfamily.Family
	Name   string
}

const (
	// pieceSize is the size at which a Batch starts a new piece.
	pieceSize = 48 << 10
	// elementsPerMessage keeps a list of the largest elements within an attribute's 64 KiB.
	elementsPerMessage = 200
	// gcInterval is how often the kernel walks a map for expired entries. It
	// ignores those at once, but they take up room until then.
	gcInterval = 10 * time.Second
	// tagType marks ruleset.Rule.Tag in a rule's user data. nft skips types that it does not know.
	tagType userdata.Type = 0x53

	create       = unix.NLM_F_CREATE
	verdictDrop  = 0
	verdictGoto  = 1<<32 + unix.NFT_GOTO // That is negative.
	policyAccept = 1
)

// Batch is a list of changes to one table, in pieces between which it may be
// cut into several transactions.
type Batch struct {
	// Changes counts the rules and elements that it adds or deletes.
	Changes int
	// Atomic has it cut only if the socket cannot take it whole.
	Atomic bool

	table    Table
	pieces   []piece
	open     encoder // the last piece
	objects  int     // in that
	messages uint32
	err      error
}

// piece is messages that must be in one transaction.
type piece struct {
	data    []byte
	objects int  // about as many as it makes events
	last    bool // of its transaction
}

// NewBatch returns an empty Batch.
func NewBatch(table Table) *Batch { return &Batch{table: table} }

// mayCut marks a place where the table is in a state fit for packets.
func (b *Batch) mayCut() {
	if len(b.open) >= pieceSize {
		b.endPiece()
	}
}

// Cut ends a transaction here.
func (b *Batch) Cut() {
	b.endPiece()
	if len(b.pieces) > 0 {
		b.pieces[len(b.pieces)-1].last = true
	}
}

func (b *Batch) endPiece() {
	if len(b.open) > 0 {
		b.pieces = append(b.pieces, piece{data: slices.Clone(b.open), objects: b.objects})
		b.open, b.objects = b.open[:0], 0
	}
}

func (b *Batch) all() []piece {
	if len(b.open) == 0 {
		return b.pieces
	}
	return append(slices.Clip(b.pieces), piece{data: b.open, objects: b.objects})
}

// message appends a message. In all kinds, the first attribute is the table.
func (b *Batch) message(operation, flags uint16, attributes func(*encoder)) {
	b.messages++
	b.objects++
	b.open.Message(operation, flags, b.messages, nfnetlink.Protocol(b.table.Family), func() {
		b.open.Name(unix.NFTA_TABLE_NAME, b.table.Name)
		attributes(&b.open)
	})
}

// AddTable creates the table, or wakes one that is dormant.
func (b *Batch) AddTable() {
	b.message(unix.NFT_MSG_NEWTABLE, create, func(e *encoder) { e.Uint32(unix.NFTA_TABLE_FLAGS, 0) })
}

// DeleteTable deletes the table with all that it has.
func (b *Batch) DeleteTable() { b.message(unix.NFT_MSG_DELTABLE, 0, func(*encoder) {}) }

// AddChain creates a chain, or resets the policy of a base chain.
func (b *Batch) AddChain(name string, hook ruleset.Hook) {
	b.message(unix.NFT_MSG_NEWCHAIN, create, func(e *encoder) {
		e.Name(unix.NFTA_CHAIN_NAME, name)
		if hook == (ruleset.Hook{}) {
			return
		}
		e.Nested(unix.NFTA_CHAIN_HOOK, func() {
			e.Uint32(unix.NFTA_HOOK_HOOKNUM, hook.Number)
			e.Uint32(unix.NFTA_HOOK_PRIORITY, uint32(hook.Priority))
		})
		e.Uint32(unix.NFTA_CHAIN_POLICY, policyAccept)
		e.Name(unix.NFTA_CHAIN_TYPE, hook.Type)
	})
}

// ReplaceChain gives a base chain another hook, and empties it.
func (b *Batch) ReplaceChain(name string, hook ruleset.Hook) {
	b.message(unix.NFT_MSG_DELCHAIN, 0, func(e *encoder) { e.Name(unix.NFTA_CHAIN_NAME, name) })
	b.AddChain(name, hook)
}

// DeleteChain deletes a chain that nothing leads to.
func (b *Batch) DeleteChain(name string) {
	b.message(unix.NFT_MSG_DELCHAIN, 0, func(e *encoder) { e.Name(unix.NFTA_CHAIN_NAME, name) })
	b.mayCut()
}

// SetRules replaces a chain's rules.
func (b *Batch) SetRules(chain string, rules []ruleset.Rule) {
	b.message(unix.NFT_MSG_DELRULE, 0, func(e *encoder) { e.Name(unix.NFTA_RULE_CHAIN, chain) })
	for _, rule := range rules {
		b.message(unix.NFT_MSG_NEWRULE, create|unix.NLM_F_APPEND, func(e *encoder) {
			e.Name(unix.NFTA_RULE_CHAIN, chain)
			e.Nested(unix.NFTA_RULE_EXPRESSIONS, func() {
				for _, x := range rule.Exprs {
					e.Nested(unix.NFTA_LIST_ELEM, func() { b.expression(x) })
				}
			})
			e.Bytes(unix.NFTA_RULE_USERDATA,
				string(userdata.Append(nil, tagType, binary.BigEndian.AppendUint64(nil, rule.Tag()))))
		})
	}
	b.Changes += len(rules)
	b.objects += len(rules) // It is taken to have had as many.
	b.mayCut()
}

// directedKeys need a direction, which the library leaves out or writes in the wrong size.
var directedKeys = []expr.CtKey{
	unix.NFT_CT_SRC_IP, unix.NFT_CT_DST_IP, unix.NFT_CT_SRC_IP6, unix.NFT_CT_DST_IP6,
	unix.NFT_CT_PROTO_SRC, unix.NFT_CT_PROTO_DST,
}

func (b *Batch) expression(x expr.Any) {
	e, family := &b.open, nfnetlink.Protocol(b.table.Family)
	add := func(encoded []byte, err error) { *e, b.err = append(*e, encoded...), errors.Join(b.err, err) }
	write, _ := x.(*expr.Payload)
	switch ct, _ := x.(*expr.Ct); {
	case write != nil && write.CsumFlags != 0 && write.CsumType == expr.CsumTypeNone:
		// The library leaves out the transport's checksum where the header has none of its own, as in IPv6.
		e.Name(unix.NFTA_EXPR_NAME, "payload")
		e.Nested(unix.NFTA_EXPR_DATA, func() {
			add(expr.MarshalExprData(family, x))
			e.Uint32(unix.NFTA_PAYLOAD_CSUM_FLAGS, write.CsumFlags)
		})
	case ct != nil && slices.Contains(directedKeys, ct.Key):
		e.Name(unix.NFTA_EXPR_NAME, "ct")
		e.Nested(unix.NFTA_EXPR_DATA, func() {
			e.Uint32(unix.NFTA_CT_KEY, uint32(ct.Key))
			e.Uint32(unix.NFTA_CT_DREG, ct.Register)
			e.Bytes(unix.NFTA_CT_DIRECTION, string([]byte{byte(ct.Direction)}))
		})
	default:
		add(expr.Marshal(family, x))
	}
}

// Shape is the definition of a set, as the kernel compares it.
type Shape struct{ flags, keyType, keySize, dataType, dataSize, capacity uint32 }

// ShapeOf returns the Shape that AddSet gives a set.
func ShapeOf(set *ruleset.Set) (s Shape) {
	s.keyType, s.keySize = set.Key.Type()
	s.dataType, s.dataSize = set.Data.Type()
	if set.Verdicts {
		s.dataType = unix.NFT_DATA_VERDICT
	}
	if set.IsMap() {
		s.flags = unix.NFT_SET_MAP
	}
	s.capacity = set.Capacity
	if s.capacity > 0 {
		s.flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
	}
	return s
}

// AddSet creates a set.
func (b *Batch) AddSet(set *ruleset.Set) {
	shape := ShapeOf(set)
	b.message(unix.NFT_MSG_NEWSET, create, func(e *encoder) {
		e.Name(unix.NFTA_SET_NAME, set.Name)
		e.Uint32(unix.NFTA_SET_ID, b.messages)
		e.Uint32(unix.NFTA_SET_FLAGS, shape.flags)
		e.Uint32(unix.NFTA_SET_KEY_TYPE, shape.keyType)
		e.Uint32(unix.NFTA_SET_KEY_LEN, shape.keySize)
		if set.IsMap() {
			e.Uint32(unix.NFTA_SET_DATA_TYPE, shape.dataType)
			e.Uint32(unix.NFTA_SET_DATA_LEN, shape.dataSize)
		}
		if set.Counts {
			const expression = 17 // NFTA_SET_EXPR
			e.Nested(expression, func() { e.Name(unix.NFTA_EXPR_NAME, "counter") })
		}
		if data := set.UserData(); data != nil {
			e.Bytes(unix.NFTA_SET_USERDATA, string(data))
		}
		if shape.capacity > 0 {
			e.Uint32(unix.NFTA_SET_GC_INTERVAL, uint32(cmp.Or(set.CollectEvery, gcInterval).Milliseconds()))
			e.Nested(unix.NFTA_SET_DESC, func() { e.Uint32(unix.NFTA_SET_DESC_SIZE, shape.capacity) })
		}
	})
	b.mayCut()
}

// DeleteSet deletes a set that no rule uses.
func (b *Batch) DeleteSet(name string) {
	b.message(unix.NFT_MSG_DELSET, 0, func(e *encoder) { e.Name(unix.NFTA_SET_NAME, name) })
	b.mayCut()
}

// FlushSet deletes all of a set's elements.
func (b *Batch) FlushSet(name string) {
	b.message(unix.NFT_MSG_DELSETELEM, 0, func(e *encoder) { e.Name(unix.NFTA_SET_ELEM_LIST_SET, name) })
}
