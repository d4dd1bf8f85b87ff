package compare

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/plan"
)

const nftTable = "kube-proxy"

// frontendMaps are keyed by an address, unless they are for NodePorts, then by a protocol and a port.
var frontendMaps = []string{"service-ips", "no-endpoint-services", "service-nodeports", "no-endpoint-nodeports"}

// nftRules is the table of kube-proxy's nftables mode. It reads each chain and
// set when a connection first comes to it: a dump of all rules at once takes
// quadratic time, and a recheck needs only a few.
type nftRules struct {
	conn *nfnetlink.Conn
	node *plan.Node
	// hooks has the base chains of each hook, in the order of their priorities.
	hooks  map[uint32][]string
	chains map[string][]nftRule
	sets   map[string]*nftSet
}

// nftRule is the encoded list of a rule's expressions.
type nftRule = nfnetlink.Attrs

type nftSet struct {
	// elements are sorted by key.
	elements  []nftElement
	intervals bool
}

type nftElement struct {
	key []byte
	// data is an encoded value or verdict.
	data nfnetlink.Attrs
	// end marks the first key after an interval.
	end bool
}

func readNFTables(conn *nfnetlink.Conn, node *plan.Node) (*nftRules, error) {
	type baseChain struct {
		name     string
		hook     uint32
		priority int32
	}
	var bases []baseChain
	r := &nftRules{conn: conn, node: node, hooks: map[uint32][]string{}}
	r.forget()
	err := r.dump(unix.NFT_MSG_GETCHAIN, func(a nfnetlink.Attrs) {
		if hook := a.Get(unix.NFTA_CHAIN_HOOK); hook != nil {
			bases = append(bases, baseChain{
				a.Name(unix.NFTA_CHAIN_NAME), hook.Uint32(unix.NFTA_HOOK_HOOKNUM),
				int32(hook.Uint32(unix.NFTA_HOOK_PRIORITY)),
			})
		}
	})
	slices.SortStableFunc(bases, func(a, b baseChain) int { return cmp.Compare(a.priority, b.priority) })
	for _, base := range bases {
		r.hooks[base.hook] = append(r.hooks[base.hook], base.name)
	}
	return r, err
}

// forget makes the next connections read the kernel again.
func (r *nftRules) forget() { r.chains, r.sets = map[string][]nftRule{}, map[string]*nftSet{} }

// dump lists objects of the table. One that has just gone counts as empty, and
// the difference that follows is checked again.
func (r *nftRules) dump(operation uint8, visit func(nfnetlink.Attrs), attributes ...[]byte) error {
	if _, err := r.conn.Dump(nfnetlink.TableOf(r.node.Family, nftTable), operation, visit, attributes...); err != nil {
		return fmt.Errorf("read the nftables table %s: %w", nftTable, err)
	}
	return nil
}

func (r *nftRules) chain(name string) (rules []nftRule, err error) {
	if rules, known := r.chains[name]; known {
		return rules, nil
	}
	err = r.dump(unix.NFT_MSG_GETRULE, func(a nfnetlink.Attrs) {
		rules = append(rules, a.Get(unix.NFTA_RULE_EXPRESSIONS))
	}, nfnetlink.String(unix.NFTA_RULE_CHAIN, name))
	r.chains[name] = rules
	return rules, err
}

func (r *nftRules) set(name string) (*nftSet, error) {
	if s := r.sets[name]; s != nil {
		return s, nil
	}
	s := &nftSet{}
	r.sets[name] = s
	if strings.HasPrefix(name, "affinity-") { // The client is taken to be new.
		return s, nil
	}
	err := r.dump(unix.NFT_MSG_GETSETELEM, func(a nfnetlink.Attrs) {
		for _, e := range a.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			end := e.Uint32(unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END != 0
			s.elements = append(s.elements, nftElement{
				e.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE), e.Get(unix.NFTA_SET_ELEM_DATA), end,
			})
			s.intervals = s.intervals || end
		}
	}, nfnetlink.String(unix.NFTA_SET_ELEM_LIST_SET, name))
	slices.SortFunc(s.elements, func(a, b nftElement) int {
		return cmp.Or(bytes.Compare(a.key, b.key), model.TrueFirst(a.end, b.end))
	})
	return s, err
}

// find looks up the key at the start of registers.
func (s *nftSet) find(registers []byte) (nftElement, bool) {
	after, _ := slices.BinarySearchFunc(s.elements, registers, func(e nftElement, key []byte) int {
		return cmp.Or(bytes.Compare(e.key, key[:len(e.key)]), -1)
	})
	if after == 0 {
		return nftElement{}, false
	}
	e := s.elements[after-1]
	return e, s.intervals && !e.end || !s.intervals && bytes.HasPrefix(registers, e.key)
}

func (r *nftRules) frontends(*plan.Plan) (found []plan.Frontend, _ error) {
	const tail = 8 // A protocol and a port, each padded to four bytes.
	for _, name := range frontendMaps {
		s, err := r.set(name)
		if err != nil {
			return nil, err
		}
		for _, e := range s.elements {
			at := len(e.key) - tail
			if at < 0 {
				return nil, fmt.Errorf("the map %s has keys of an unknown kind", name)
			}
			addr, _ := netip.AddrFromSlice(e.key[:at]) // None for a NodePort.
			found = append(found, plan.Frontend{
				Addr: addr, Protocol: model.Protocol(e.key[at]), Port: binary.BigEndian.Uint16(e.key[at+4:]),
			})
		}
	}
	return found, nil
}
