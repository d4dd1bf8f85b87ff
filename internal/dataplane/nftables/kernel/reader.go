package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Reader reads one table. What does not exist reads as empty.
type Reader struct {
	lastElement [4096]byte // Failover reads thousands, which would keep the collector busy.

	family ipfamily.Family
	table  nfnetlink.Table
	conn   nfnetlink.Conn
}

// NewReader opens a socket in the calling thread's network namespace.
func NewReader(table Table) (*Reader, error) {
	r := &Reader{family: table.Family, table: nfnetlink.TableOf(table.Family, table.Name)}
	return r, r.conn.Open()
}

// Close closes the socket.
func (r *Reader) Close() error { return r.conn.Close() }

func (r *Reader) dump(operation uint8, visit func(nfnetlink.Attrs), attributes ...[]byte) (bool, error) {
	interrupted, err := r.conn.Dump(r.table, operation, visit, attributes...)
	return interrupted, r.explain(err)
}

// get reads one object. It returns nil if there is none.
func (r *Reader) get(operation uint8, attributes ...[]byte) (nfnetlink.Attrs, error) {
	object, err := r.conn.Get(r.table.Request(operation, 0, attributes...), make([]byte, 4096))
	return object, r.explain(err)
}

func (r *Reader) explain(err error) error {
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("read the %s nftables table %s: %w", r.family, r.table.Name, err)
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
			e := Entry{Left: time.Duration(element.Uint64(unix.NFTA_SET_ELEM_EXPIRATION)) * time.Millisecond}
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

// element reads one element, which lasts until the next call. It returns nil if there is none.
func (r *Reader) element(set, key string) (nfnetlink.Attrs, error) {
	var e encoder
	e.Name(unix.NFTA_SET_ELEM_LIST_SET, set)
	e.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, func() {
		e.Nested(unix.NFTA_LIST_ELEM, func() { putKey(&e, key) })
	})
	a, err := r.conn.Get(r.table.Request(unix.NFT_MSG_GETSETELEM, 0, e), r.lastElement[:])
	return a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).Get(unix.NFTA_LIST_ELEM), r.explain(err)
}

// Has reports whether a set has a key.
func (r *Reader) Has(set, key string) (bool, error) {
	element, err := r.element(set, key)
	return element != nil, err
}

// Left returns the time that an entry has left, or 0 if there is none.
func (r *Reader) Left(set, key string) (time.Duration, error) {
	element, err := r.element(set, key)
	return time.Duration(element.Uint64(unix.NFTA_SET_ELEM_EXPIRATION)) * time.Millisecond, err
}

// Counters reads the counter of one element. It returns nil if there is none.
func (r *Reader) Counters(set, key string) (*report.Counters, error) {
	element, err := r.element(set, key)
	counter := element.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA)
	if err != nil || counter == nil {
		return nil, err
	}
	return &report.Counters{
		Packets: counter.Uint64(unix.NFTA_COUNTER_PACKETS),
		Bytes:   counter.Uint64(unix.NFTA_COUNTER_BYTES),
	}, nil
}
