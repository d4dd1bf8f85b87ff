// Package nfnetlink talks to netfilter's subsystems, such as nf_tables,
// conntrack and nfacct, over netlink. Every wait for the kernel has a deadline.
package nfnetlink

import (
	"encoding/binary"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/pkg/ipfamily"
)

const (
	// headerSize is that of struct nfgenmsg, which comes before the attributes.
	headerSize = 4
	// dumpBuffer is the most that the kernel puts into one datagram of a dump.
	dumpBuffer = 32 << 10
	// defaultTimeout is long because deleting a large table takes seconds.
	defaultTimeout = 30 * time.Second
)

// Protocol returns netfilter's number for a family.
func Protocol(family ipfamily.Family) uint8 {
	if family == ipfamily.IPv6 {
		return unix.NFPROTO_IPV6
	}
	return unix.NFPROTO_IPV4
}

// Request returns a message for an operation of a subsystem, such as
// NFT_MSG_GETGEN of NFNL_SUBSYS_NFTABLES. The attributes are already encoded.
func Request(subsystem, operation, protocol uint8, flags netlink.HeaderFlags, attributes ...[]byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{
			Type: netlink.HeaderType(subsystem)<<8 | netlink.HeaderType(operation), Flags: netlink.Request | flags,
		},
		Data: append([]byte{protocol, unix.NFNETLINK_V0, 0, 0}, slices.Concat(attributes...)...),
	}
}

// String encodes an attribute that holds a name.
func String(attribute uint16, name string) []byte {
	e := netlink.NewAttributeEncoder()
	e.String(attribute, name)
	encoded, _ := e.Encode() // It fails only on a name of 64 kB.
	return encoded
}

// Attributes returns the encoded attributes of a reply.
func Attributes(reply netlink.Message) []byte { return reply.Data[min(len(reply.Data), headerSize):] }

// Conn is a socket for a caller who keeps one open: closing a socket waits for
// any nftables commit in progress. After an error replies may be left unread.
type Conn struct {
	conn    *netlink.Conn
	timeout time.Duration
}

// Dial opens a socket.
func Dial() (*Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: dumpBuffer})
	if err != nil {
		return nil, err
	}
	return &Conn{conn, defaultTimeout}, nil
}

// Close closes the socket.
func (c *Conn) Close() error { return c.conn.Close() }

func (c *Conn) renewDeadline() error { return c.conn.SetDeadline(time.Now().Add(c.timeout)) }

func (c *Conn) send(requests ...netlink.Message) error {
	if err := c.renewDeadline(); err != nil {
		return err
	}
	_, err := c.conn.SendMessages(requests)
	return err
}

// Execute sends requests together, of which one must ask for a dump or an
// acknowledgement, and returns the replies to that.
func (c *Conn) Execute(requests ...netlink.Message) ([]netlink.Message, error) {
	if err := c.send(requests...); err != nil {
		return nil, err
	}
	return c.conn.Receive()
}

// Stream yields the replies to a dump as they arrive. The time that the caller
// spends on them does not count against the kernel.
func (c *Conn) Stream(request netlink.Message) iter.Seq2[netlink.Message, error] {
	return func(yield func(netlink.Message, error) bool) {
		if err := c.send(request); err != nil {
			yield(netlink.Message{}, err)
			return
		}
		for reply, err := range c.conn.ReceiveIter() {
			if !yield(reply, err) {
				return
			}
			_ = c.renewDeadline() // On a closed socket the next read fails too.
		}
	}
}

// Get returns the reply to a request for one object, kept in buffer. It reads
// the socket itself: conntrack marks such a reply as multi-part but sends no
// end, for which Execute would wait until its deadline.
func (c *Conn) Get(request netlink.Message, buffer []byte) (reply netlink.Message, err error) {
	if err := c.send(request); err != nil {
		return reply, err
	}
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return reply, err
	}
	var n int
	var readErr error
	// The kernel has answered by the time that send returns.
	err = raw.Control(func(fd uintptr) { n, readErr = unix.Read(int(fd), buffer) })
	err = errors.Join(err, readErr)
	if err != nil {
		return reply, err
	}
	if err := reply.UnmarshalBinary(buffer[:n]); err != nil {
		return reply, err
	}
	if reply.Header.Type == netlink.Error && len(reply.Data) >= 4 {
		return reply, unix.Errno(-int32(binary.NativeEndian.Uint32(reply.Data)))
	}
	return reply, nil
}

// Execute is [Conn.Execute] on a socket of its own. It repeats a dump that a
// commit interrupted, since that may miss entries.
func Execute(requests ...netlink.Message) ([]netlink.Message, error) {
	const attempts = 10
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	for range attempts {
		replies, err := conn.Execute(slices.Clone(requests)...)
		interrupted := func(m netlink.Message) bool { return m.Header.Flags&netlink.DumpInterrupted != 0 }
		if err != nil || !slices.ContainsFunc(replies, interrupted) {
			return replies, err
		}
	}
	return nil, errors.New("the ruleset keeps changing while it is read")
}

// Query executes a request, and calls visit with the attributes of each reply.
func Query(request netlink.Message, visit func(*netlink.AttributeDecoder)) error {
	replies, err := Execute(request)
	if err != nil {
		return err
	}
	for _, reply := range replies {
		d, err := netlink.NewAttributeDecoder(Attributes(reply))
		if err != nil {
			return err
		}
		d.ByteOrder = binary.BigEndian
		visit(d)
		if d.Err() != nil {
			return d.Err()
		}
	}
	return nil
}
