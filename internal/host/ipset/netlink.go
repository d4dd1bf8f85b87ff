// Package ipset keeps sets of addresses that iptables rules fill. It speaks netlink
// itself, so no ipset program is needed. vishvananda/netlink's functions for that
// panic on an error that is no errno.
package ipset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/sluice/sluice/internal/host/nfnetlink"
	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	setType = "hash:ip"
	// revision is one of that type's which every kernel since 3.19 has.
	revision = 4
	// The flags of a listing, from linux/netfilter/ipset/ip_set.h.
	namesOnly, headersOnly = 1 << 1, 1 << 2
	// maxMembers bounds a set's memory, whatever the number of forged sources.
	maxMembers = 1 << 19
)

func number(kind uint16, n int) []byte {
	return nfnetlink.Uint32(kind|unix.NLA_F_NET_BYTEORDER, uint32(n))
}

func named(name string) []byte { return nfnetlink.String(nl.IPSET_ATTR_SETNAME, name) }

func typeIn(family ipfamily.Family) []byte {
	return append(nfnetlink.String(nl.IPSET_ATTR_TYPENAME, setType),
		nfnetlink.Attr(nl.IPSET_ATTR_FAMILY, nfnetlink.Protocol(family))...)
}

// Supported reports whether the kernel has the type of set that a Keeper makes.
func Supported(family ipfamily.Family) (bool, error) {
	var c conn
	defer c.Close()
	_, err := c.execute(nl.IPSET_CMD_TYPE, 0, typeIn(family))
	if nfnetlink.Absent(err) || errors.Is(err, unix.Errno(nl.IPSET_ERR_FIND_TYPE)) {
		return false, nil
	}
	return err == nil, err
}

// shape is what cannot be changed of a set, but by replacing it.
type shape struct{ buckets, seconds int }

// header describes a set in the kernel.
type header struct {
	shape
	members, references int
}

type conn struct{ nfnetlink.Conn }

func (c *conn) execute(command uint8, flags uint16, attributes ...[]byte) ([]nfnetlink.Reply, error) {
	return c.Execute(nfnetlink.Request(unix.NFNL_SUBSYS_IPSET, command, unix.AF_INET, flags,
		nfnetlink.Attr(nl.IPSET_ATTR_PROTOCOL, nl.IPSET_PROTOCOL), slices.Concat(attributes...)))
}

// close does not wait, as Close does for any nftables commit in progress.
func (c *conn) close() { go c.Close() }

// do runs a command. It is no error if a set to destroy is gone, or if a member to add is there.
func (c *conn) do(command uint8, name string, attributes ...[]byte) error {
	_, err := c.execute(command, unix.NLM_F_ACK, named(name), slices.Concat(attributes...))
	if err == nil || command == nl.IPSET_CMD_DESTROY && errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("ipset %s: %w", name, err)
}

func (c *conn) create(family ipfamily.Family, name string, s shape) error {
	return c.do(nl.IPSET_CMD_CREATE, name, typeIn(family), nfnetlink.Attr(nl.IPSET_ATTR_REVISION, revision),
		nfnetlink.Nested(nl.IPSET_ATTR_DATA, number(nl.IPSET_ATTR_HASHSIZE, s.buckets),
			number(nl.IPSET_ATTR_MAXELEM, maxMembers), number(nl.IPSET_ATTR_TIMEOUT, s.seconds)))
}

// list returns the sets whose names have a prefix. It asks for the header of each
// by name, since those of other programs' large sets are costly.
func (c *conn) list(prefix string) (map[string]header, error) {
	names, err := c.names(prefix)
	if err != nil {
		return nil, err
	}
	headers := make(map[string]header, len(names))
	for _, name := range names {
		replies, err := c.execute(nl.IPSET_CMD_LIST, unix.NLM_F_DUMP, named(name),
			number(nl.IPSET_ATTR_FLAGS, headersOnly))
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("look at the ipset %s: %w", name, err)
		}
		for _, reply := range replies[:min(len(replies), 1)] {
			data := reply.Get(nl.IPSET_ATTR_DATA)
			get := func(kind uint16) int { return int(data.Uint32(kind)) }
			headers[name] = header{
				shape{get(nl.IPSET_ATTR_HASHSIZE), get(nl.IPSET_ATTR_TIMEOUT)},
				get(nl.IPSET_ATTR_ELEMENTS), get(nl.IPSET_ATTR_REFERENCES),
			}
		}
	}
	return headers, nil
}

func (c *conn) names(prefix string) (names []string, err error) {
	replies, err := c.execute(nl.IPSET_CMD_LIST, unix.NLM_F_DUMP, number(nl.IPSET_ATTR_FLAGS, namesOnly))
	if err != nil && !nfnetlink.Absent(err) {
		return nil, fmt.Errorf("list the ipsets: %w", err)
	}
	for _, reply := range replies {
		name := reply.Name(nl.IPSET_ATTR_SETNAME)
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names, nil
}

// Member is a member of a set of any type. What that type lacks is zero.
type Member struct {
	Addr     netip.Addr
	Protocol uint8
	Port     uint16
	// Second is the address or network that follows the port.
	Second  netip.Prefix
	seconds int // that it has left
}

// Members lists a set. It has none if it is missing, or if the kernel has no ipset.
func Members(name string) (members []Member, err error) {
	var c conn
	defer c.Close()
	err = c.visit(name, func(m Member) { members = append(members, m) })
	if errors.Is(err, unix.ENOENT) || nfnetlink.Absent(err) {
		return nil, nil
	}
	return members, err
}

func (c *conn) visit(name string, visit func(Member)) error {
	address := func(a nfnetlink.Attrs) (addr netip.Addr) {
		for _, ip := range a.All() {
			addr, _ = netip.AddrFromSlice(ip)
		}
		return addr
	}
	replies, err := c.execute(nl.IPSET_CMD_LIST, unix.NLM_F_DUMP, named(name))
	if err != nil {
		return fmt.Errorf("list the ipset %s: %w", name, err)
	}
	for _, reply := range replies {
		for _, m := range reply.Get(nl.IPSET_ATTR_ADT).All() {
			second := address(m.Get(nl.IPSET_ATTR_IP2))
			bits := second.BitLen()
			if cidr := m.Get(nl.IPSET_ATTR_CIDR2); len(cidr) == 1 {
				bits = int(cidr[0])
			}
			visit(Member{
				address(m.Get(nl.IPSET_ATTR_IP)), m.Uint8(nl.IPSET_ATTR_PROTO), m.Uint16(nl.IPSET_ATTR_PORT),
				netip.PrefixFrom(second, bits), int(m.Uint32(nl.IPSET_ATTR_TIMEOUT)),
			})
		}
	}
	return nil
}

// members returns the seconds that each member has left.
func (c *conn) members(name string) (map[netip.Addr]int, error) {
	members := map[netip.Addr]int{}
	return members, c.visit(name, func(m Member) { members[m.Addr] = m.seconds })
}

// add is the inverse of members, with extra seconds for each. Those who have no time left are left out.
func (c *conn) add(name string, members map[netip.Addr]int, extra int) error {
	const batch, ipv4Address, ipv6Address = 1000, 1, 2
	var entries [][]byte
	for address, seconds := range members {
		kind := uint16(ipv4Address)
		if address.Is6() {
			kind = ipv6Address
		}
		if seconds+extra > 0 {
			ip := nfnetlink.Attr(kind|unix.NLA_F_NET_BYTEORDER, address.AsSlice()...)
			entries = append(entries, nfnetlink.Nested(nl.IPSET_ATTR_DATA,
				nfnetlink.Nested(nl.IPSET_ATTR_IP, ip), number(nl.IPSET_ATTR_TIMEOUT, seconds+extra)))
		}
	}
	for some := range slices.Chunk(entries, batch) {
		err := c.do(nl.IPSET_CMD_ADD, name, number(nl.IPSET_ATTR_LINENO, 0),
			nfnetlink.Nested(nl.IPSET_ATTR_ADT, some...))
		if err != nil {
			return err
		}
	}
	return nil
}

// Destroy destroys the sets that doomed picks. It tries for a few seconds: the kernel
// lets go of a set some time after the last rule that used it was deleted.
func Destroy(doomed func(name string) bool) error {
	var c conn
	defer c.close()
	left, err := c.names("")
	if err != nil {
		return err
	}
	left = slices.DeleteFunc(left, func(name string) bool { return !doomed(name) })
	destroy := func() (bool, error) {
		left = slices.DeleteFunc(left, func(name string) bool {
			failure := c.do(nl.IPSET_CMD_DESTROY, name)
			if failure != nil {
				err = failure
			}
			return failure == nil
		})
		return len(left) == 0, nil
	}
	if wait.ExponentialBackoff(wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Steps: 6}, destroy) != nil {
		return fmt.Errorf("cannot destroy %d ipsets, which other programs' rules may use: %w", len(left), err)
	}
	return nil
}
