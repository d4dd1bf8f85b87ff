package layout

import (
	"encoding/binary"
	"net/netip"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// token stands for an endpoint of a list with affinity, in the form of an
// address. It follows from the endpoint alone, so it outlasts changes and restarts.
//
//	0xAAAAPPBB   A: from the address   P: from the port   B: the bucket, from the address
//
// Neither hexadecimal digit of a bucket is zero.
type token uint32

const (
	bucketBits token = 0xff
	highDigit  token = 0xf0
	lowDigit   token = 0x0f
	// portBits are all set in a token that stands for a pod, on whatever port.
	portBits token = 0xff00

	digitValues = 15
)

// addr returns the address that a rule sees.
func (l *Layout) addr(t token) netip.Addr {
	var raw [16]byte
	binary.BigEndian.PutUint32(raw[12:], uint32(t))
	if l.ip.Word == "ip" {
		return netip.AddrFrom4([4]byte(raw[12:]))
	}
	return netip.AddrFrom16(raw)
}

// tokensOf returns the tokens of a list's endpoints. Those of one pod differ only
// in portBits between lists that have the same podSeed.
func tokensOf(endpoints []netip.AddrPort, podSeed, portSeed uint32) []token {
	tokens, taken := make([]token, len(endpoints)), make(map[token]bool, len(endpoints))
	for i, e := range endpoints {
		pod := ruleset.HashOf(e.Addr(), podSeed, 1<<16, 0)
		port := 1 + (portSeed+uint32(e.Port()))%0xfe
		bucket := ruleset.HashOf(e.Addr(), podSeed+1, digitValues*digitValues, 0)
		t := token(pod<<16 | port<<8 | (1+bucket/digitValues)<<4 | (1 + bucket%digitValues))
		for taken[t] {
			t += 1 << 16
		}
		tokens[i], taken[t] = t, true
	}
	return tokens
}
