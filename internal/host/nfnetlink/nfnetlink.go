// Package nfnetlink is the one layer that talks to netfilter's subsystems, such as
// nf_tables, conntrack and ipset, over netlink. Every wait for an answer has a deadline.
package nfnetlink

import (
	"cmp"
	"errors"
	"fmt"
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
func Request(subsystem, operation, protocol uint8, flags uint16, attributes ...[]byte) netlink.Message {
	return netlink.Message{
		Header: netlink.Header{
			Type:  netlink.HeaderType(subsystem)<<8 | netlink.HeaderType(operation),
			Flags: netlink.Request | netlink.HeaderFlags(flags),
		},
		Data: append([]byte{protocol, unix.NFNETLINK_V0, 0, 0}, slices.Concat(attributes...)...),
	}
}

// Reply is one message from the kernel.
type Reply struct {
	Attrs
	Header   netlink.Header
	Protocol uint8
}

func replyOf(m netlink.Message) Reply {
	if len(m.Data) < headerSize {
		return Reply{Header: m.Header}
	}
	return Reply{m.Data[headerSize:], m.Header, m.Data[0]}
}

// interrupted reports whether a commit came during the dump, which may then miss entries.
func (r Reply) interrupted() bool { return r.Header.Flags&netlink.DumpInterrupted != 0 }

// Absent reports whether the error of a well-formed request says that the kernel
// lacks its subsystem, or netfilter's netlink altogether.
func Absent(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP)
}

// Conn is a socket for a caller who keeps one open: closing a socket waits for
// any nftables commit in progress. After an error replies may be left unread.
// The zero Conn opens with its first request.
type Conn struct {
	conn    *netlink.Conn
	timeout time.Duration // defaultTimeout if 0
}

// Open opens the socket in the calling thread's network namespace, unless it is open.
func (c *Conn) Open() (err error) {
	if c.conn == nil {
		c.conn, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{MessageBufferSize: dumpBuffer})
	}
	return err
}

// Close closes the socket, and ends a Read that waits.
func (c *Conn) Close() error {
	if c.conn == nil {
		return nil
	}
	return c.conn.Close()
}

func (c *Conn) renewDeadline() error {
	return c.conn.SetDeadline(time.Now().Add(cmp.Or(c.timeout, defaultTimeout)))
}

func (c *Conn) send(request netlink.Message) error {
	if err := c.Open(); err != nil {
		return err
	}
	if err := c.renewDeadline(); err != nil {
		return err
	}
	_, err := c.conn.Send(request)
	return err
}

// Stream yields the replies to a request as they arrive. The time that the caller
// spends on them does not count against the kernel.
func (c *Conn) Stream(request netlink.Message) iter.Seq2[Reply, error] {
	return func(yield func(Reply, error) bool) {
		if err := c.send(request); err != nil {
			yield(Reply{}, err)
			return
		}
		for m, err := range c.conn.ReceiveIter() {
			if !yield(replyOf(m), err) {
				return
			}
			_ = c.renewDeadline() // On a closed socket the next read fails too.
		}
	}
}

// Execute returns all replies to a request, which must ask for some.
func (c *Conn) Execute(request netlink.Message) ([]Reply, error) {
	if err := c.send(request); err != nil {
		return nil, err
	}
	messages, err := c.conn.Receive()
	replies := make([]Reply, len(messages))
	for i, m := range messages {
		replies[i] = replyOf(m)
	}
	return replies, err
}

// Execute is [Conn.Execute] on a socket of its own. It repeats a dump that a commit interrupted.
func Execute(request netlink.Message) ([]Reply, error) {
	const attempts = 10
	var c Conn
	defer c.Close()
	for range attempts {
		if replies, err := c.Execute(request); !slices.ContainsFunc(replies, Reply.interrupted) {
			return replies, err
		}
	}
	return nil, errors.New("the ruleset keeps changing while it is read")
}

// Get returns the reply to a request for one object, kept in buffer. Conntrack marks
// such a reply as multi-part but sends no end, for which Execute would wait until its deadline.
func (c *Conn) Get(request netlink.Message, buffer []byte) (Attrs, error) {
	if err := c.send(request); err != nil {
		return nil, err
	}
	reply, err := c.Read(buffer)
	return reply.Attrs, err
}

// Subscribe has Read return the events of some groups, of which that many bytes may wait.
// A user namespace gets no more than net.core.rmem_max allows.
func (c *Conn) Subscribe(room int, groups ...uint32) error {
	if err := c.Open(); err != nil {
		return err
	}
	err := c.conn.SetReadBuffer(room)
	for _, group := range groups {
		err = errors.Join(err, c.conn.JoinGroup(group))
	}
	return err
}

// Read waits for a message that the kernel sends by itself, and keeps it in buffer.
func (c *Conn) Read(buffer []byte) (Reply, error) {
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return Reply{}, err
	}
	var n int
	closed := raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), buffer)
		return !errors.Is(err, unix.EAGAIN)
	})
	if err := cmp.Or(closed, err); err != nil {
		return Reply{}, err
	}
	var m netlink.Message
	if err := m.UnmarshalBinary(buffer[:n]); err != nil {
		return Reply{}, fmt.Errorf("%w: %w", unix.EBADMSG, err)
	}
	if m.Header.Type == netlink.Error && len(m.Data) >= 4 {
		return Reply{}, unix.Errno(-int32(native.Uint32(m.Data)))
	}
	return replyOf(m), nil
}
