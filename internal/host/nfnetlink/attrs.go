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

// All yields the type and payload of each attribute.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	const flags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			size := int(binary.NativeEndian.Uint16(rest))
			if size < unix.NLA_HDRLEN || size > len(rest) || !yield(binary.NativeEndian.Uint16(rest[2:])&^flags, rest[unix.NLA_HDRLEN:size]) {
				return
			}
			rest = rest[min(len(rest), (size+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
		}
	}
}

// Get returns the payload of an attribute, or nil.
func (a Attrs) Get(attribute uint16) Attrs {
	for kind, payload := range a.All() {
		if kind == attribute {
			return payload
		}
	}
	return nil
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
