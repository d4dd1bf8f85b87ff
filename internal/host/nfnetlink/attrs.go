package nfnetlink

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Attrs is a list of encoded attributes, or one attribute's payload. Reading it
// allocates nothing, and what is missing or cut short reads as zero.
type Attrs []byte

// cut splits off the first attribute. Its payload is nil if there is none.
func (a Attrs) cut() (kind uint16, payload, rest Attrs) {
	const flags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
	if len(a) < unix.NLA_HDRLEN {
		return 0, nil, nil
	}
	size := int(binary.NativeEndian.Uint16(a))
	if size < unix.NLA_HDRLEN || size > len(a) {
		return 0, nil, nil
	}
	padded := min(len(a), (size+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1))
	return binary.NativeEndian.Uint16(a[2:]) &^ flags, a[unix.NLA_HDRLEN:size], a[padded:]
}

// All yields the type and payload of each attribute.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for kind, payload, rest := a.cut(); payload != nil && yield(kind, payload); {
			kind, payload, rest = rest.cut()
		}
	}
}

// Get returns the payload of an attribute, or nil. It does not use All, which
// allocates where it is inlined into the body of another iterator.
func (a Attrs) Get(attribute uint16) Attrs {
	kind, payload, rest := a.cut()
	for payload != nil && kind != attribute {
		kind, payload, rest = rest.cut()
	}
	return payload
}

// Uint8 returns an attribute that holds a byte.
func (a Attrs) Uint8(attribute uint16) uint8 { return uint8(a.number(attribute, 1)) }

// Uint16 returns an attribute that holds a big-endian number, as do the next two.
func (a Attrs) Uint16(attribute uint16) uint16 { return uint16(a.number(attribute, 2)) }
func (a Attrs) Uint32(attribute uint16) uint32 { return uint32(a.number(attribute, 4)) }
func (a Attrs) Uint64(attribute uint16) uint64 { return a.number(attribute, 8) }

func (a Attrs) number(attribute uint16, size int) uint64 {
	var number [8]byte
	if payload := a.Get(attribute); len(payload) == size {
		copy(number[8-size:], payload)
	}
	return binary.BigEndian.Uint64(number[:])
}

// Name returns an attribute that holds a name.
func (a Attrs) Name(attribute uint16) string {
	return string(bytes.TrimRight(a.Get(attribute), "\x00"))
}
