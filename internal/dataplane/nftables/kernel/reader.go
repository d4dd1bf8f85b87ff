package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/report"
)

// Reader reads one table. What does not exist reads as empty.
type Reader struct {
	table Table
	conn  *nfnetlink.Conn
}

// NewReader opens a socket in the calling thread's network namespace.
func NewReader(table Table) (*Reader, error) {
	conn, err := nfnetlink.Dial()
	return &Reader{table, conn}, err
}

// Close closes the socket.
func (r *Reader) Close() error { return r.conn.Close() }

func (r *Reader) request(operation uint8, flags netlink.HeaderFlags, attributes ...[]byte) netlink.Message {
	attributes = append(attributes, nfnetlink.String(unix.NFTA_TABLE_NAME, r.table.Name))
	return nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, operation, nfnetlink.Protocol(r.table.Family), flags,
		attributes...)
}

// dump visits the table's objects of one kind. It reports whether anyone
// committed meanwhile, which can make a dump of chains or sets skip some.
func (r *Reader) dump(
	operation uint8, visit func(nfnetlink.Attrs), attributes ...[]byte,
) (interrupted bool, err error) {
	for reply, err := range r.conn.Stream(r.request(operation, netlink.Dump, attributes...)) {
		switch a := nfnetlink.Attrs(nfnetlink.Attributes(reply)); {
		case errors.Is(err, unix.ENOENT):
			return false, nil
		case err != nil:
			return false, r.cannotRead(err)
		case a.Name(unix.NFTA_TABLE_NAME) == r.table.Name:
			visit(a)
		}
		interrupted = interrupted || reply.Header.Flags&netlink.DumpInterrupted != 0
	}
	return interrupted, nil
}

// get reads one object. It returns nil if there is none.
func (r *Reader) get(operation uint8, attributes ...[]byte) (nfnetlink.Attrs, error) {
	reply, err := r.conn.Get(r.request(operation, 0, attributes...), make([]byte, 4096))
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil, nil
	case err != nil:
		return nil, r.cannotRead(err)
	}
	return nfnetlink.Attributes(reply), nil
}

func (r *Reader) cannotRead(err error) error {
	return fmt.Errorf("read the %s nftables table %s: %w", r.table.Family, r.table.Name, err)
}

// State reports whether the table exists, and whether it is active: there, and not dormant.
func (r *Reader) State() (exists, active bool, err error) {
	a, err := r.get(unix.NFT_MSG_GETTABLE)
	return a != nil, a != nil && a.Uint32(unix.NFTA_TABLE_FLAGS)&unix.NFT_TABLE_F_DORMANT == 0, err
}

// Chain reads one chain's definition.
func (r *Reader) Chain(name string) (chain ListedChain, exists bool, err error) {
	a, err := r.get(unix.NFT_MSG_GETCHAIN, nfnetlink.String(unix.NFTA_CHAIN_NAME, name))
	return listedChain(a), a != nil, err
}

// Listing has a table's chains and named sets, without their contents.
type Listing struct {
	// Active is false for a table that is missing or dormant.
	Exists, Active bool
	Chains         map[string]ListedChain
	Sets           map[string]Shape
}

// ListedChain is a chain's definition.
type ListedChain struct {
	Hook ruleset.Hook
	// Drops says that a base chain's policy is not accept.
	Drops bool
	// Used says that it has a rule, or that something leads to it.
	Used bool
}

// List reads the Listing. Beside a neighbour that never rests it returns what
// any of a few attempts has seen.
func (r *Reader) List() (Listing, error) {
	const attempts = 3
	l := Listing{Chains: map[string]ListedChain{}, Sets: map[string]Shape{}}
	var err error
	l.Exists, l.Active, err = r.State()
	if !l.Exists {
		return l, err
	}
	visitors := []struct {
		operation uint8
		visit     func(nfnetlink.Attrs)
	}{
		{unix.NFT_MSG_GETCHAIN, func(a nfnetlink.Attrs) { l.Chains[a.Name(unix.NFTA_CHAIN_NAME)] = listedChain(a) }},
		{unix.NFT_MSG_GETSET, func(a nfnetlink.Attrs) {
			if a.Uint32(unix.NFTA_SET_FLAGS)&unix.NFT_SET_ANONYMOUS == 0 {
				l.Sets[a.Name(unix.NFTA_SET_NAME)] = listedShape(a)
			}
		}},
	}
	for _, v := range visitors {
		for again, i := true, 0; again && i < attempts; i++ {
			again, err = r.dump(v.operation, v.visit)
			if err != nil {
				return l, err
			}
		}
	}
	return l, nil
}

func listedChain(a nfnetlink.Attrs) ListedChain {
	c := ListedChain{Used: a.Uint32(unix.NFTA_CHAIN_USE) > 0}
	if hook := a.Get(unix.NFTA_CHAIN_HOOK); hook != nil {
		c.Hook = ruleset.Hook{
			Type: a.Name(unix.NFTA_CHAIN_TYPE), Number: hook.Uint32(unix.NFTA_HOOK_HOOKNUM),
			Priority: int32(hook.Uint32(unix.NFTA_HOOK_PRIORITY)),
		}
		c.Drops = a.Uint32(unix.NFTA_CHAIN_POLICY) != policyAccept
	}
	return c
}

func listedShape(a nfnetlink.Attrs) Shape {
	s := Shape{
		flags: a.Uint32(unix.NFTA_SET_FLAGS), keyType: a.Uint32(unix.NFTA_SET_KEY_TYPE),
		keySize:  a.Uint32(unix.NFTA_SET_KEY_LEN),
		dataType: a.Uint32(unix.NFTA_SET_DATA_TYPE),
		capacity: a.Get(unix.NFTA_SET_DESC).Uint32(unix.NFTA_SET_DESC_SIZE),
	}
	if s.dataType != unix.NFT_DATA_VERDICT {
		s.dataSize = a.Uint32(unix.NFTA_SET_DATA_LEN)
	}
	return s
}

// Holds reports whether a set of this Shape can stand in for one of the other.
// The names of types do not count: nft numbers them its own way.
func (s Shape) Holds(other Shape) bool {
	const concatenated = 0x80 // NFT_SET_CONCAT, which some releases of nft add
	return s.flags&^concatenated == other.flags && s.keySize == other.keySize && s.dataSize == other.dataSize &&
		s.capacity == other.capacity
}

// Digest reads a chain's rules.
func (r *Reader) Digest(chain string) (d ruleset.Digest, err error) {
	_, err = r.dump(unix.NFT_MSG_GETRULE, func(a nfnetlink.Attrs) {
		// Another program's user data may be anything.
		data := a.Get(unix.NFTA_RULE_USERDATA)
		if len(data) == 10 && userdata.Type(data[0]) == tagType {
			d.Add(binary.BigEndian.Uint64(data[2:]))
		} else {
			d.Add(0)
		}
	}, nfnetlink.String(unix.NFTA_RULE_CHAIN, chain))
	return d, err
}

// Elements visits a set's elements. Its time grows with the square of their number.
func (r *Reader) Elements(set string, visit func(Entry)) error {
	_, err := r.dump(unix.NFT_MSG_GETSETELEM, func(a nfnetlink.Attrs) {
		for _, element := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			e := Entry{Left: time.Duration(uint64Of(element.Get(unix.NFTA_SET_ELEM_EXPIRATION))) * time.Millisecond}
			e.Key = string(element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE))
			e.Value = valueOf(element.Get(unix.NFTA_SET_ELEM_DATA))
			// No Element has a counter beside its verdict, as those of earlier releases had: nft cannot load that.
			if e.Value != "" && element.Get(unix.NFTA_SET_ELEM_EXPR) != nil {
				e.Value += " with a statement"
			}
			visit(e)
		}
	}, nfnetlink.String(unix.NFTA_SET_ELEM_LIST_SET, set))
	return err
}

func valueOf(data nfnetlink.Attrs) string {
	verdict := data.Get(unix.NFTA_DATA_VERDICT)
	switch code := verdict.Uint32(unix.NFTA_VERDICT_CODE); {
	case verdict == nil:
		return string(data.Get(unix.NFTA_DATA_VALUE))
	case code == verdictDrop:
		return ruleset.Dropped
	case code == verdictGoto:
		return verdict.Name(unix.NFTA_VERDICT_CHAIN)
	default:
		return fmt.Sprint("verdict ", int32(code)) // It is no chain's name.
	}
}

func uint64Of(payload []byte) uint64 {
	if len(payload) != 8 {
		return 0
	}
	return binary.BigEndian.Uint64(payload)
}

// element reads one element. It returns nil if there is none.
func (r *Reader) element(set, key string) (nfnetlink.Attrs, error) {
	var e encoder
	e.name(unix.NFTA_SET_ELEM_LIST_SET, set)
	e.nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func() {
		e.nested(unix.NFTA_LIST_ELEM, func() { e.key(key) })
	})
	a, err := r.get(unix.NFT_MSG_GETSETELEM, e)
	return a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Get(unix.NFTA_LIST_ELEM), err
}

// Has reports whether a set has a key.
func (r *Reader) Has(set, key string) (bool, error) {
	element, err := r.element(set, key)
	return element != nil, err
}

// Counters reads the counter of one element. It returns nil if there is none.
func (r *Reader) Counters(set, key string) (*report.Counters, error) {
	element, err := r.element(set, key)
	counter := element.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA)
	if err != nil || counter == nil {
		return nil, err
	}
	return &report.Counters{
		Packets: uint64Of(counter.Get(unix.NFTA_COUNTER_PACKETS)),
		Bytes:   uint64Of(counter.Get(unix.NFTA_COUNTER_BYTES)),
	}, nil
}
