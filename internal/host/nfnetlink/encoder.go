package nfnetlink

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// Encoder appends messages and attributes to itself, and allocates nothing else.
type Encoder []byte

// Message appends a request to nf_tables, with the attributes that the function appends.
func (e *Encoder) Message(operation, flags uint16, sequence uint32, protocol uint8, attributes func()) {
	start, kind := len(*e), unix.NFNL_SUBSYS_NFTABLES<<8|operation
	*e = native.AppendUint16(native.AppendUint16(native.AppendUint32(*e, 0), kind), unix.NLM_F_REQUEST|flags)
	*e = append(native.AppendUint32(native.AppendUint32(*e, sequence), 0), protocol, unix.NFNETLINK_V0, 0, 0)
	attributes()
	native.PutUint32((*e)[start:], uint32(len(*e)-start))
}

func (e *Encoder) header(kind uint16, size int) {
	*e = native.AppendUint16(native.AppendUint16(*e, uint16(unix.NLA_HDRLEN+size)), kind)
}

// Bytes appends an attribute, whose payload must be under 64 KiB.
func (e *Encoder) Bytes(kind uint16, payload string) {
	e.header(kind, len(payload))
	*e = append(append(*e, payload...), "\x00\x00\x00"[:-len(payload)&3]...)
}

// Name appends an attribute that holds a name.
func (e *Encoder) Name(kind uint16, name string) { e.Bytes(kind, name+"\x00") }

// Uint32 appends an attribute that holds a big-endian number, as does Uint64.
func (e *Encoder) Uint32(kind uint16, n uint32) {
	e.header(kind, 4)
	*e = binary.BigEndian.AppendUint32(*e, n)
}

func (e *Encoder) Uint64(kind uint16, n uint64) {
	e.header(kind, 8)
	*e = binary.BigEndian.AppendUint64(*e, n)
}

// Nested appends an attribute that holds those which the function appends.
func (e *Encoder) Nested(kind uint16, attributes func()) {
	start := len(*e)
	e.header(kind|unix.NLA_F_NESTED, 0)
	attributes()
	native.PutUint16((*e)[start:], uint16(len(*e)-start))
}

// Attr returns one attribute by itself, for a small request. So do the next four.
func Attr(kind uint16, payload ...byte) []byte {
	var e Encoder
	e.Bytes(kind, string(payload))
	return e
}

func String(kind uint16, name string) []byte { return Attr(kind, []byte(name+"\x00")...) }

func Uint16(kind uint16, n uint16) []byte { return Attr(kind, byte(n>>8), byte(n)) }

func Uint32(kind uint16, n uint32) []byte {
	return Attr(kind, binary.BigEndian.AppendUint32(nil, n)...)
}

func Nested(kind uint16, inner ...[]byte) []byte {
	return Attr(kind|unix.NLA_F_NESTED, slices.Concat(inner...)...)
}
