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

// Uint32 returns an attribute that holds a big-endian number.
func (a Attrs) Uint32(attribute uint16) uint32 {
	if payload := a.Get(attribute); len(payload) == 4 {
		return binary.BigEndian.Uint32(payload)
	}
	return 0
}

// Name returns an attribute that holds a name.
func (a Attrs) Name(attribute uint16) string {
	return string(bytes.TrimRight(a.Get(attribute), "\x00"))
}
