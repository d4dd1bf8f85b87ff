// Package ruleset describes nftables objects. Each knows two forms of itself:
// the text that nft reads, and the expressions or bytes that the kernel does.
// It knows nothing of Services, and touches no kernel.
package ruleset

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"net/netip"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// Hook attaches a base chain to the packet path. Its policy is always accept.
type Hook struct {
	Type     string // nat or filter
	Number   uint32 // such as NF_INET_PRE_ROUTING
	Priority int32
}

func (h Hook) String() string {
	name := [...]string{"prerouting", "input", "forward", "output", "postrouting"}[h.Number]
	return fmt.Sprintf("type %s hook %s priority %d; policy accept;", h.Type, name, h.Priority)
}

// Chain is a chain whose rules are built only when they are asked for: most
// chains are shared, and named far more often than written.
type Chain struct {
	Name  string
	Hook  Hook // zero for a regular chain
	Rules func() []Rule
}

// Rule is a sequence of matches and statements, or just one of them.
type Rule struct {
	Text  string
	Exprs []expr.Any
}

// Join makes one rule of several parts.
func Join(parts ...Rule) Rule {
	var rule Rule
	texts := make([]string, len(parts))
	for i, part := range parts {
		texts[i] = part.Text
		rule.Exprs = append(rule.Exprs, part.Exprs...)
	}
	rule.Text = strings.Join(texts, " ")
	return rule
}

// Tag identifies a rule. It is stored with the rule, because the kernel returns
// expressions in a form of its own that differs between releases.
func (r Rule) Tag() uint64 {
	h := fnv.New64a()
	_, _ = h.Write([]byte(r.Text)) // It cannot fail.
	return h.Sum64()
}

// Digest sums up a chain's rules.
type Digest struct {
	Rules int
	sum   uint64
}

// Add appends a rule by its Tag.
func (d *Digest) Add(tag uint64) {
	const prime = 1099511628211
	d.Rules, d.sum = d.Rules+1, (d.sum+1)*prime^tag
}

// DigestOf returns the Digest of a chain with these rules.
func DigestOf(rules []Rule) (d Digest) {
	for _, rule := range rules {
		d.Add(rule.Tag())
	}
	return d
}

// Set is a set, a map to Data, or a map to verdicts.
type Set struct {
	Name      string
	Key, Data Tuple
	Verdicts  bool
	// Counts gives each element a counter of the packets that match it.
	Counts bool
	// Capacity, if set, makes a set that packets fill, with entries that expire.
	Capacity uint32
	// CollectEvery, if set, is how often the kernel frees the room of expired entries.
	CollectEvery time.Duration
}

// Element is an entry of a Set. Key and Value are the kernel's bytes, except
// that a verdict is the name of the chain to go to, or Dropped.
type Element struct{ Key, Value string }

// Dropped is the Value of an Element whose verdict is drop.
const Dropped = "drop"

// Declaration returns the lines that define the Set for nft.
func (s *Set) Declaration() []string {
	// nft has no name for the type of a drawn number, and needs an example.
	word, describe := "type ", func(v Value) string { return v.kind.Name }
	if s.Key.hasNumber() {
		word, describe = "typeof ", func(v Value) string { return v.Text }
	}
	line := word + s.Key.join(describe)
	switch {
	case s.Verdicts:
		line += " : verdict"
	case s.Data != nil:
		line += " : " + s.Data.join(describe)
	}
	if s.Capacity > 0 {
		return []string{line, fmt.Sprint("size ", s.Capacity), "flags dynamic,timeout"}
	}
	if s.Counts {
		return []string{line, "counter"}
	}
	return []string{line}
}

// IsMap reports whether elements have a Value.
func (s *Set) IsMap() bool { return s.Verdicts || s.Data != nil }

// Format returns an element as nft reads it.
func (s *Set) Format(e Element) string {
	switch key := s.Key.format(e.Key); {
	case s.Data != nil:
		return key + " : " + s.Data.format(e.Value)
	case !s.Verdicts:
		return key
	case e.Value == Dropped:
		return key + " : drop"
	default:
		return key + " : goto " + e.Value
	}
}

// Bytes builds the Key or Value of an Element. Each field is padded to a register.
type Bytes []byte

// Addr appends an address.
func (b Bytes) Addr(addr netip.Addr) Bytes {
	if addr.Is4() {
		raw := addr.As4()
		return append(b, raw[:]...)
	}
	raw := addr.As16()
	return append(b, raw[:]...)
}

// Protocol appends an IP protocol number.
func (b Bytes) Protocol(number uint8) Bytes { return append(b, number, 0, 0, 0) }

// Port appends a port.
func (b Bytes) Port(port uint16) Bytes { return append(b, byte(port>>8), byte(port), 0, 0) }

// Number appends what numgen or jhash yields.
func (b Bytes) Number(n uint32) Bytes { return binary.NativeEndian.AppendUint32(b, n) }

// Fields is an Element's Key or Value, taken apart. Of repeated fields it has the last.
type Fields struct {
	Addr     netip.Addr
	Protocol uint8
	Port     uint16
	Number   uint32
}

// Parse takes apart bytes of the Tuple's size.
func (t Tuple) Parse(data string) (f Fields) {
	for _, v := range t {
		field := []byte(data[:v.kind.Bytes])
		switch v.kind {
		case nftables.TypeInetProto:
			f.Protocol = field[0]
		case nftables.TypeInetService:
			f.Port = binary.BigEndian.Uint16(field)
		case number:
			f.Number = binary.NativeEndian.Uint32(field)
		default:
			f.Addr, _ = netip.AddrFromSlice(field)
		}
		data = data[4*v.registers():]
	}
	return f
}

func (t Tuple) format(data string) string {
	return t.join(func(v Value) string {
		f := Tuple{v}.Parse(data)
		data = data[4*v.registers():]
		switch v.kind {
		case nftables.TypeInetProto:
			return fmt.Sprint(f.Protocol) // A name would need /etc/protocols.
		case nftables.TypeInetService:
			return fmt.Sprint(f.Port)
		case number:
			return fmt.Sprint(f.Number)
		}
		return f.Addr.String()
	})
}
