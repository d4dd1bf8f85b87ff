package kernel

import (
	"encoding/binary"
	"iter"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// encoder appends netlink messages to itself, and allocates nothing else.
type encoder []byte

var native = binary.NativeEndian

func (e *encoder) message(kind, flags uint16, sequence uint32, protocol, resource uint8, attributes func()) {
	start := len(*e)
	*e = native.AppendUint16(native.AppendUint16(native.AppendUint32(*e, 0), kind), unix.NLM_F_REQUEST|flags)
	*e = append(native.AppendUint32(native.AppendUint32(*e, sequence), 0), protocol, unix.NFNETLINK_V0, 0, resource)
	attributes()
	native.PutUint32((*e)[start:], uint32(len(*e)-start))
}

func (e *encoder) header(kind uint16, size int) {
	*e = native.AppendUint16(native.AppendUint16(*e, uint16(unix.NLA_HDRLEN+size)), kind)
}

func (e *encoder) bytes(kind uint16, payload string) {
	e.header(kind, len(payload))
	*e = append(append(*e, payload...), "\x00\x00\x00"[:-len(payload)&3]...)
}

func (e *encoder) name(kind uint16, name string) { e.bytes(kind, name+"\x00") }

func (e *encoder) uint32(kind uint16, n uint32) {
	e.header(kind, 4)
	*e = binary.BigEndian.AppendUint32(*e, n)
}

func (e *encoder) duration(kind uint16, d time.Duration) {
	e.header(kind, 8)
	*e = binary.BigEndian.AppendUint64(*e, uint64(d.Milliseconds()))
}

func (e *encoder) nested(kind uint16, attributes func()) {
	start := len(*e)
	e.header(kind|unix.NLA_F_NESTED, 0)
	attributes()
	native.PutUint16((*e)[start:], uint16(len(*e)-start))
}

func (e *encoder) data(kind uint16, payload string) {
	e.nested(kind, func() { e.bytes(unix.NFTA_DATA_VALUE, payload) })
}

// key appends an element's key. The empty one is the catch-all of Linux 5.13,
// which only another program adds.
func (e *encoder) key(key string) {
	const catchAll = 2 // NFT_SET_ELEM_CATCHALL
	if key == "" {
		e.uint32(unix.NFTA_SET_ELEM_FLAGS, catchAll)
	} else {
		e.data(unix.NFTA_SET_ELEM_KEY, key)
	}
}

// value appends the Value of one of a set's elements.
func (e *encoder) value(set *ruleset.Set, value string) {
	if set.Data != nil {
		e.data(unix.NFTA_SET_ELEM_DATA, value)
	}
	if !set.Verdicts {
		return
	}
	e.nested(unix.NFTA_SET_ELEM_DATA, func() {
		e.nested(unix.NFTA_DATA_VERDICT, func() {
			if value == ruleset.Dropped {
				e.uint32(unix.NFTA_VERDICT_CODE, verdictDrop)
				return
			}
			e.uint32(unix.NFTA_VERDICT_CODE, verdictGoto)
			e.name(unix.NFTA_VERDICT_CHAIN, value)
		})
	})
}

// verdictGoto is NFT_GOTO, which is negative.
const verdictGoto = 1<<32 + unix.NFT_GOTO

// message is a netlink message with its header.
type message []byte

// messagesOf yields the messages of a datagram or of a piece.
func messagesOf(data []byte) iter.Seq[message] {
	return func(yield func(message) bool) {
		for len(data) >= unix.NLMSG_HDRLEN+4 {
			size := int(native.Uint32(data))
			if size < unix.NLMSG_HDRLEN+4 || size > len(data) || !yield(data[:size]) {
				return
			}
			data = data[min(len(data), (size+3)&^3):]
		}
	}
}

func (m message) kind() uint16                { return native.Uint16(m[4:]) }
func (m message) sequence() uint32            { return native.Uint32(m[8:]) }
func (m message) attributes() nfnetlink.Attrs { return nfnetlink.Attrs(m[unix.NLMSG_HDRLEN+4:]) }

// The kinds of object.
const (
	kindTable = "table"
	kindChain = "chain"
	kindSet   = "set"
)

// The operations of Linux 6.3 that delete without an error for what is missing.
const (
	destroyTable = 26 + iota
	destroyChain
	destroyRule
	destroySet
	destroyElement
)

// object returns the table, chain or set that a request or an event is about.
func (m message) object() (kind, name string) {
	switch a := m.attributes(); m.kind() & 0xff {
	case unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_DELTABLE, destroyTable:
		return kindTable, a.Name(unix.NFTA_TABLE_NAME)
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN, destroyChain:
		return kindChain, a.Name(unix.NFTA_CHAIN_NAME)
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE, destroyRule:
		return kindChain, a.Name(unix.NFTA_RULE_CHAIN)
	case unix.NFT_MSG_NEWSET, unix.NFT_MSG_DELSET, destroySet, unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM,
		destroyElement:
		return kindSet, a.Name(unix.NFTA_SET_NAME)
	}
	return "", ""
}
