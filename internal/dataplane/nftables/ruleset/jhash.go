package ruleset

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// HashOf returns what the kernel computes for Hash of an address. Its function
// is Bob Jenkins's lookup3.
func HashOf(addr netip.Addr, seed, modulus, offset uint32) uint32 {
	data := addr.AsSlice()
	start := 0xdeadbeef + uint32(len(data)) + seed
	s := [3]uint32{start, start, start}
	if len(data) > 12 {
		for i := range s {
			s[i] += binary.NativeEndian.Uint32(data[4*i:])
		}
		for i, turn := range []int{4, 6, 8, 16, 19, 4} {
			x, y, z := &s[i%3], &s[(i+1)%3], &s[(i+2)%3]
			*x = (*x - *z) ^ bits.RotateLeft32(*z, turn)
			*z += *y
		}
		data = data[12:]
	}
	s[0] += binary.LittleEndian.Uint32(data)
	for i, turn := range []int{14, 11, 25, 16, 4, 14, 24} {
		x, y := &s[(i+2)%3], s[(i+1)%3]
		*x = (*x ^ y) - bits.RotateLeft32(y, turn)
	}
	return uint32(uint64(s[2])*uint64(modulus)>>32) + offset
}
