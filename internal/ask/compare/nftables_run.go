package compare

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/plan"
	"github.com/sluice/sluice/pkg/report"
)

// This file runs a connection's first packet through nftables rules, as the
// kernel does. So it depends on what kube-proxy's rules do, and not on how a
// release of it lays them out.

const (
	// The verdicts that package unix lacks.
	nfDrop, nfAccept = 0, 1
	// ctStateNew is the bit of "ct state new".
	ctStateNew = 1 << 3
	// maxDepth is the kernel's limit on nested chains.
	maxDepth = 16
)

// machine is one packet on its way.
type machine struct {
	*nftRules
	plan.Connection
	network, transport []byte
	// registers has room for the longest key after the last register.
	registers [2 * (unix.NFT_REG_MAX + 1) * unix.NFT_REG_SIZE]byte

	endpoints []netip.AddrPort
	verdict   report.Verdict
}

// step is how a rule ends for one draw of its random number.
type step struct {
	code  int32
	chain string
	// draws is how many numbers the rule draws from, or 0.
	draws uint32
}

func (r *nftRules) follow(conn plan.Connection) (Fate, error) {
	m := &machine{nftRules: r, Connection: conn}
	m.buildHeaders()
	hooks := []uint32{unix.NF_INET_PRE_ROUTING, unix.NF_INET_FORWARD}
	switch local := r.node.IsLocal(conn.To); {
	case conn.From.Node && local:
		hooks = []uint32{unix.NF_INET_LOCAL_OUT, unix.NF_INET_LOCAL_IN}
	case conn.From.Node:
		hooks = []uint32{unix.NF_INET_LOCAL_OUT}
	case local:
		hooks = []uint32{unix.NF_INET_PRE_ROUTING, unix.NF_INET_LOCAL_IN}
	}
	for _, hook := range hooks {
		for _, chain := range r.hooks[hook] {
			if _, err := m.runChain(chain, 0); err != nil || m.verdict != "" {
				return Fate{Verdict: m.verdict}, err
			}
			if len(m.endpoints) > 0 {
				return forwarded(m.endpoints), nil
			}
		}
	}
	return Fate{Verdict: report.NotAService}, nil
}

func (m *machine) buildHeaders() {
	size, protocol, source := 20, 9, 12
	if m.To.Is6() {
		size, protocol, source = 40, 6, 8
	}
	m.network, m.transport = make([]byte, size), make([]byte, 20)
	m.network[protocol] = byte(m.Frontend.Protocol)
	copy(m.network[source:], append(m.From.Addr.AsSlice(), m.To.AsSlice()...))
	binary.BigEndian.PutUint16(m.transport[2:], m.Frontend.Port)
}

// runChain reports whether the packet can come back from a chain without a verdict.
func (m *machine) runChain(name string, depth int) (returns bool, err error) {
	if depth > maxDepth {
		return false, errors.New("the chains form a loop")
	}
	rules, err := m.chain(name)
	if err != nil {
		return false, err
	}
	for _, rule := range rules {
		goesOn := false
		for draw, draws := uint32(0), uint32(1); draw < draws; draw++ {
			s, err := m.runRule(rule, draw)
			if err != nil {
				return false, fmt.Errorf("chain %s: %w", name, err)
			}
			on, back, err := m.carryOut(s, depth)
			if err != nil {
				return false, err
			}
			goesOn, returns, draws = goesOn || on, returns || back, s.draws
		}
		if !goesOn {
			return returns, nil
		}
	}
	return true, nil
}

// carryOut reports whether the packet goes on to the next rule, or leaves the chain.
func (m *machine) carryOut(s step, depth int) (goesOn, returns bool, err error) {
	switch s.code {
	case unix.NFT_CONTINUE, unix.NFT_BREAK:
		goesOn = true
	case unix.NFT_JUMP:
		goesOn, err = m.runChain(s.chain, depth+1)
	case unix.NFT_GOTO:
		returns, err = m.runChain(s.chain, depth+1)
	case unix.NFT_RETURN:
		returns = true
	case nfDrop:
		m.verdict = cmp.Or(m.verdict, report.Dropped)
	}
	return goesOn, returns, err
}

func (m *machine) runRule(rule nftRule, draw uint32) (s step, err error) {
	s.code = unix.NFT_CONTINUE
	for _, expression := range rule.All() {
		err = m.evaluate(bytes.TrimRight(expression.Get(unix.NFTA_EXPR_NAME), "\x00"),
			expression.Get(unix.NFTA_EXPR_DATA), draw, &s)
		if err != nil || s.code != unix.NFT_CONTINUE {
			break
		}
	}
	return s, err
}

func (m *machine) evaluate(name []byte, a nfnetlink.Attrs, draw uint32, s *step) error {
	switch string(name) {
	case "counter", "log", "dynset":
	case "payload":
		return m.loadPayload(a)
	case "meta":
		return m.loadMeta(a)
	case "ct":
		if key := a.Uint32(unix.NFTA_CT_KEY); key != unix.NFT_CT_STATE {
			return fmt.Errorf("cannot model the conntrack key %d", key)
		}
		m.storeNumber(a.Uint32(unix.NFTA_CT_DREG), ctStateNew)
	case "fib":
		return m.loadAddressType(a)
	case "numgen":
		s.draws = a.Uint32(unix.NFTA_NG_MODULUS)
		m.storeNumber(a.Uint32(unix.NFTA_NG_DREG), draw+a.Uint32(unix.NFTA_NG_OFFSET))
	case "immediate":
		m.storeData(a.Uint32(unix.NFTA_IMMEDIATE_DREG), a.Get(unix.NFTA_IMMEDIATE_DATA), s)
	case "bitwise":
		m.mask(a)
	case "cmp":
		m.compare(a, s)
	case "lookup":
		return m.lookUp(a, s)
	case "reject":
		m.verdict, s.code = report.Rejected, nfDrop
	case "nat":
		addr, _ := netip.AddrFromSlice(m.register(a.Uint32(unix.NFTA_NAT_REG_ADDR_MIN))[:m.To.BitLen()/8])
		port := binary.BigEndian.Uint16(m.register(a.Uint32(unix.NFTA_NAT_REG_PROTO_MIN)))
		m.endpoints, s.code = append(m.endpoints, netip.AddrPortFrom(addr, port)), nfAccept
	default:
		return fmt.Errorf("cannot model the expression %q", name)
	}
	return nil
}

// register returns the registers from one on. They have two sets of numbers.
func (m *machine) register(number uint32) []byte {
	if number <= unix.NFT_REG_MAX {
		return m.registers[number*unix.NFT_REG_SIZE:]
	}
	return m.registers[unix.NFT_REG_SIZE+(number-unix.NFT_REG32_00)*unix.NFT_REG32_SIZE:]
}

// store pads with zeros, as a key made of several values needs.
func (m *machine) store(number uint32, value []byte) {
	register := m.register(number)
	clear(register[:(len(value)+3)&^3])
	copy(register, value)
}

func (m *machine) storeNumber(number, value uint32) {
	binary.NativeEndian.PutUint32(m.register(number), value)
}

func (m *machine) storeData(number uint32, data nfnetlink.Attrs, s *step) {
	if verdict := data.Get(unix.NFTA_DATA_VERDICT); verdict != nil {
		s.code, s.chain = int32(verdict.Uint32(unix.NFTA_VERDICT_CODE)), verdict.Name(unix.NFTA_VERDICT_CHAIN)
	} else {
		m.store(number, data.Get(unix.NFTA_DATA_VALUE))
	}
}

func (m *machine) loadPayload(a nfnetlink.Attrs) error {
	var header []byte
	switch a.Uint32(unix.NFTA_PAYLOAD_BASE) {
	case unix.NFT_PAYLOAD_NETWORK_HEADER:
		header = m.network
	case unix.NFT_PAYLOAD_TRANSPORT_HEADER:
		header = m.transport
	}
	from := int(a.Uint32(unix.NFTA_PAYLOAD_OFFSET))
	to := from + int(a.Uint32(unix.NFTA_PAYLOAD_LEN))
	if to > len(header) || a.Get(unix.NFTA_PAYLOAD_DREG) == nil {
		return errors.New("cannot model a rule that does more than read a packet's headers")
	}
	m.store(a.Uint32(unix.NFTA_PAYLOAD_DREG), header[from:to])
	return nil
}

func (m *machine) loadMeta(a nfnetlink.Attrs) error {
	switch register, key := a.Uint32(unix.NFTA_META_DREG), a.Uint32(unix.NFTA_META_KEY); {
	case register == 0: // It sets the mark, on which no verdict depends.
	case key == unix.NFT_META_MARK:
		m.storeNumber(register, 0)
	case key == unix.NFT_META_L4PROTO:
		m.store(register, []byte{byte(m.Frontend.Protocol)})
	case key == unix.NFT_META_IIFNAME:
		var name [unix.IFNAMSIZ]byte
		copy(name[:], m.From.Interface)
		m.store(register, name[:])
	default:
		return fmt.Errorf("cannot model the meta key %d", key)
	}
	return nil
}

func (m *machine) loadAddressType(a nfnetlink.Attrs) error {
	if a.Uint32(unix.NFTA_FIB_RESULT) != unix.NFT_FIB_RESULT_ADDRTYPE {
		return errors.New("cannot model a look-up of a route")
	}
	local := m.node.IsLocal(m.To)
	if a.Uint32(unix.NFTA_FIB_FLAGS)&unix.NFTA_FIB_F_SADDR != 0 {
		local = m.From.Node
	}
	kind := uint32(unix.RTN_UNICAST)
	if local {
		kind = unix.RTN_LOCAL
	}
	m.storeNumber(a.Uint32(unix.NFTA_FIB_DREG), kind)
	return nil
}

func (m *machine) mask(a nfnetlink.Attrs) {
	from, to := m.register(a.Uint32(unix.NFTA_BITWISE_SREG)), m.register(a.Uint32(unix.NFTA_BITWISE_DREG))
	mask := a.Get(unix.NFTA_BITWISE_MASK).Get(unix.NFTA_DATA_VALUE)
	xor := a.Get(unix.NFTA_BITWISE_XOR).Get(unix.NFTA_DATA_VALUE)
	for i := range min(len(mask), len(xor)) {
		to[i] = from[i]&mask[i] ^ xor[i]
	}
}

func (m *machine) compare(a nfnetlink.Attrs, s *step) {
	value := a.Get(unix.NFTA_CMP_DATA).Get(unix.NFTA_DATA_VALUE)
	c := bytes.Compare(m.register(a.Uint32(unix.NFTA_CMP_SREG))[:len(value)], value)
	holds := [...]bool{
		unix.NFT_CMP_EQ: c == 0, unix.NFT_CMP_NEQ: c != 0,
		unix.NFT_CMP_LT: c < 0, unix.NFT_CMP_LTE: c <= 0, unix.NFT_CMP_GT: c > 0, unix.NFT_CMP_GTE: c >= 0,
	}
	if !holds[a.Uint32(unix.NFTA_CMP_OP)] {
		s.code = unix.NFT_BREAK
	}
}

func (m *machine) lookUp(a nfnetlink.Attrs, s *step) error {
	set, err := m.set(a.Name(unix.NFTA_LOOKUP_SET))
	if err != nil {
		return err
	}
	element, found := set.find(m.register(a.Uint32(unix.NFTA_LOOKUP_SREG)))
	if inverted := a.Uint32(unix.NFTA_LOOKUP_FLAGS)&unix.NFT_LOOKUP_F_INV != 0; found == inverted {
		s.code = unix.NFT_BREAK
	} else if a.Get(unix.NFTA_LOOKUP_DREG) != nil {
		m.storeData(a.Uint32(unix.NFTA_LOOKUP_DREG), element.data, s)
	}
	return nil
}
