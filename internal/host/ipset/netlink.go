// Package ipset keeps sets of addresses that iptables rules fill. It speaks netlink
// itself, so no ipset program is needed. vishvananda/netlink's functions for that
// panic on an error that is no errno.
package ipset

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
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

// Request returns a message for one of ipset's commands.
func Request(command uint8, flags netlink.HeaderFlags, attributes ...[]byte) netlink.Message {
	version := attribute(nl.IPSET_ATTR_PROTOCOL, []byte{nl.IPSET_PROTOCOL})
	return nfnetlink.Request(unix.NFNL_SUBSYS_IPSET, command, unix.AF_INET, flags, version,
		slices.Concat(attributes...))
}

// Named returns the attribute that names a set.
func Named(name string) []byte { return nfnetlink.String(nl.IPSET_ATTR_SETNAME, name) }

func attribute(kind uint16, payload []byte) []byte {
	encoded, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: kind, Data: payload}}) // None has 64 kB.
	return encoded
}

func nested(kind uint16, inner ...[]byte) []byte {
	return attribute(kind|unix.NLA_F_NESTED, slices.Concat(inner...))
}

func number(kind uint16, n int) []byte {
	return attribute(kind|unix.NLA_F_NET_BYTEORDER, binary.BigEndian.AppendUint32(nil, uint32(n)))
}

func typeIn(family ipfamily.Family) []byte {
	return append(nfnetlink.String(nl.IPSET_ATTR_TYPENAME, setType),
		attribute(nl.IPSET_ATTR_FAMILY, []byte{nfnetlink.Protocol(family)})...)
}

// Supported reports whether the kernel has the type of set that a Keeper makes.
func Supported(family ipfamily.Family) (bool, error) {
	_, err := nfnetlink.Execute(Request(nl.IPSET_CMD_TYPE, 0, typeIn(family)))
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

// conn is a socket that is opened for its first request. Closing one may take long.
type conn struct{ socket *nfnetlink.Conn }

func (c *conn) execute(request netlink.Message) (replies []netlink.Message, err error) {
	if c.socket == nil {
		c.socket, err = nfnetlink.Dial()
		if err != nil {
			return nil, err
		}
	}
	return c.socket.Execute(request)
}

func (c *conn) close() {
	if c.socket != nil {
		go c.socket.Close() // It waits for any nftables commit in progress.
	}
}

// do runs a command. It is no error if a set to destroy is gone, or if a member to add is there.
func (c *conn) do(command uint8, name string, attributes ...[]byte) error {
	_, err := c.execute(Request(command, netlink.Acknowledge, Named(name), slices.Concat(attributes...)))
	if err == nil || command == nl.IPSET_CMD_DESTROY && errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("ipset %s: %w", name, err)
}

func (c *conn) create(family ipfamily.Family, name string, s shape) error {
	return c.do(nl.IPSET_CMD_CREATE, name, typeIn(family), attribute(nl.IPSET_ATTR_REVISION, []byte{revision}),
		nested(nl.IPSET_ATTR_DATA, number(nl.IPSET_ATTR_HASHSIZE, s.buckets),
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
		replies, err := c.execute(Request(nl.IPSET_CMD_LIST, netlink.Dump, Named(name),
			number(nl.IPSET_ATTR_FLAGS, headersOnly)))
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, fmt.Errorf("look at the ipset %s: %w", name, err)
		}
		for _, reply := range replies[:min(len(replies), 1)] {
			data := nfnetlink.Attrs(nfnetlink.Attributes(reply)).Get(nl.IPSET_ATTR_DATA)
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
	replies, err := c.execute(Request(nl.IPSET_CMD_LIST, netlink.Dump, number(nl.IPSET_ATTR_FLAGS, namesOnly)))
	if err != nil && !nfnetlink.Absent(err) {
		return nil, fmt.Errorf("list the ipsets: %w", err)
	}
	for _, reply := range replies {
		name := nfnetlink.Attrs(nfnetlink.Attributes(reply)).Name(nl.IPSET_ATTR_SETNAME)
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names, nil
}

// members returns the seconds that each member has left, by its encoded address.
func (c *conn) members(name string) (map[string]int, error) {
	replies, err := c.execute(Request(nl.IPSET_CMD_LIST, netlink.Dump, Named(name)))
	if err != nil {
		return nil, fmt.Errorf("list the ipset %s: %w", name, err)
	}
	members := map[string]int{}
	for _, reply := range replies {
		for _, member := range nfnetlink.Attrs(nfnetlink.Attributes(reply)).Get(nl.IPSET_ATTR_ADT).All() {
			for _, address := range member.Get(nl.IPSET_ATTR_IP).All() {
				members[string(address)] = int(member.Uint32(nl.IPSET_ATTR_TIMEOUT))
			}
		}
	}
	return members, nil
}

// add is the inverse of members, with extra seconds for each. Those who have no time left are left out.
func (c *conn) add(name string, members map[string]int, extra int) error {
	const batch, ipv4Address, ipv6Address = 1000, 1, 2
	var entries [][]byte
	for address, seconds := range members {
		kind := uint16(ipv4Address)
		if len(address) > 4 {
			kind = ipv6Address
		}
		if seconds+extra > 0 {
			entries = append(entries, nested(nl.IPSET_ATTR_DATA,
				nested(nl.IPSET_ATTR_IP, attribute(kind|unix.NLA_F_NET_BYTEORDER, []byte(address))),
				number(nl.IPSET_ATTR_TIMEOUT, seconds+extra)))
		}
	}
	for some := range slices.Chunk(entries, batch) {
		err := c.do(nl.IPSET_CMD_ADD, name, number(nl.IPSET_ATTR_LINENO, 0), nested(nl.IPSET_ATTR_ADT, some...))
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
