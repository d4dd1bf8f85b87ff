package nfnetlink

import (
	"errors"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Feed is a subscription to events that come too often to wake up for each. Unlike
// a Conn it is unknown to Go's poller, which would be woken even while nobody reads.
type Feed struct {
	fd     int
	buffer [8 << 10]byte
}

// OpenFeed subscribes to the events of some groups that pass a filter. That many bytes
// of them may wait. A user namespace gets no more than net.core.rmem_max allows.
func OpenFeed(room int, filter []bpf.Instruction, groups ...int) (*Feed, error) {
	raw, err := bpf.Assemble(filter)
	if err != nil {
		return nil, err
	}
	program := make([]unix.SockFilter, len(raw))
	for at, i := range raw {
		program[at] = unix.SockFilter{Code: i.Op, Jt: i.Jt, Jf: i.Jf, K: i.K}
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, room) != nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, room)
	}
	attached := &unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	err = errors.Join(err, unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, attached),
		unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &Feed{fd: fd}, nil
}

// Close ends the subscription.
func (f *Feed) Close() error { return unix.Close(f.fd) }

// Wait returns when there is an event, and at the latest after limit.
func (f *Feed) Wait(limit time.Duration) {
	// After an error it has only returned early.
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(f.fd), Events: unix.POLLIN}}, int(limit.Milliseconds()))
}

// Next returns an event, which is valid until the next call. The error is EAGAIN if
// none waits, and ENOBUFS if some were lost.
func (f *Feed) Next() (Reply, error) {
	n, err := unix.Read(f.fd, f.buffer[:])
	if err != nil {
		return Reply{}, err
	}
	var m netlink.Message
	err = m.UnmarshalBinary(f.buffer[:n])
	return replyOf(m), err
}
