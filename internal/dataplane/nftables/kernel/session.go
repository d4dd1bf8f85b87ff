package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// maxPieces is what one system call can take, less the two frames: about 50 MB.
	maxPieces = 1022
	// quietAbove is the size from which a Batch is written without a listener.
	// With one, the kernel holds a page for each element until the commit ends.
	quietAbove = 256 << 10
)

// Session writes tables, and hears of other programs' changes to them. Both
// families share one, because a listener for one hears the other's writes.
type Session struct {
	mu      sync.Mutex // The kernel takes one transaction at a time anyway.
	fd      int
	limit   int // of one transaction, in bytes
	monitor *monitor
}

// Dial opens a Session in the calling thread's network namespace. With a
// sendBuffer of 0 it takes the largest that the kernel allows.
func Dial(sendBuffer int) (*Session, error) {
	fd, port, err := socket()
	if err != nil {
		return nil, err
	}
	s := &Session{fd: fd}
	grow(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, cmp.Or(sendBuffer, 64<<20))
	size, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	s.limit = size - 256 // The frames, and what the kernel keeps back.
	// An error would otherwise quote the whole message.
	if err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)); err == nil {
		s.monitor, err = newMonitor(port)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return s, nil
}

func socket() (fd int, port uint32, err error) {
	if fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER); err != nil {
		return 0, 0, fmt.Errorf("open a netfilter socket: %w", err)
	}
	var own unix.Sockaddr
	if err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err == nil {
		own, err = unix.Getsockname(fd)
	}
	if addr, ok := own.(*unix.SockaddrNetlink); ok {
		return fd, addr.Pid, nil
	}
	return 0, 0, errors.Join(fmt.Errorf("bind a netfilter socket: %w", err), unix.Close(fd))
}

// grow enlarges a buffer. A user namespace gets no more than the machine's sysctl allows.
func grow(fd, forced, plain, size int) {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, plain, size) // The default will do.
	}
}

// Close closes the sockets.
func (s *Session) Close() error { return errors.Join(s.monitor.close(), unix.Close(s.fd)) }

// Commit writes a Batch in one transaction or, if the socket cannot take that,
// in as few as it can. It returns the number that were sent.
func (s *Session) Commit(b *Batch) (transactions int, err error) {
	if b.Empty() || b.err != nil {
		return 0, b.err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.size() > quietAbove {
		resume := s.monitor.pause()
		defer func() { resume(transactions, err == nil) }()
	}
	for pieces := b.all(); len(pieces) > 0 && len(pieces[0]) > 0 && err == nil; transactions++ {
		n := s.fitting(pieces)
		err, pieces = s.send(pieces[:n], true), pieces[n:]
	}
	return transactions, err
}

// Try has the kernel check a Batch, and then undo it. It changes nothing. Of a
// Batch that does not fit one transaction it checks the start, and says so.
func (s *Session) Try(b *Batch) (whole bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pieces := b.all()
	n := s.fitting(pieces)
	return n == len(pieces), errors.Join(b.err, s.send(pieces[:n], false))
}

// fitting returns how many pieces go into the next transaction: at least one.
func (s *Session) fitting(pieces [][]byte) int {
	size := 0
	for i, piece := range pieces {
		if size += len(piece); i > 0 && size > s.limit || i == maxPieces {
			return i
		}
	}
	return len(pieces)
}

func frame(kind uint16) (e encoder) {
	e.message(kind, 0, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES, func() {})
	return e
}

// send runs one transaction. The kernel aborts one that lacks its closing frame.
// It has finished when the system call returns, and answers only with errors.
func (s *Session) send(pieces [][]byte, commit bool) error {
	buffers := slices.Concat([][]byte{frame(unix.NFNL_MSG_BATCH_BEGIN)}, pieces)
	if commit {
		buffers = append(buffers, frame(unix.NFNL_MSG_BATCH_END))
	}
	if _, err := unix.SendmsgBuffers(s.fd, buffers, nil, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}, 0); err != nil {
		return fmt.Errorf("send a transaction to nftables: %w", err)
	}
	var first error
	overflowed, reply := false, make([]byte, 256)
	for {
		n, err := unix.Read(s.fd, reply)
		switch {
		case errors.Is(err, unix.ENOBUFS): // The first errors are still there.
			overflowed = true
		case errors.Is(err, unix.EAGAIN) && first == nil && overflowed:
			return &Rejection{Errno: unix.ENOBUFS}
		case errors.Is(err, unix.EAGAIN):
			return first
		case err != nil:
			return fmt.Errorf("read the answer of nftables: %w", err)
		case first == nil && n >= unix.NLMSG_HDRLEN+4:
			first = rejection(reply[:n], pieces)
		}
	}
}

// Rejection is the kernel's refusal of a transaction.
type Rejection struct {
	Errno unix.Errno
	// Object is such as "chain services". It is empty if the fault is in no one message.
	Object string
}

func (r *Rejection) Error() string {
	return fmt.Sprintf("nftables rejects %s: %v", cmp.Or(r.Object, "the transaction"), r.Errno)
}

func (r *Rejection) Unwrap() error { return r.Errno }

func rejection(reply message, pieces [][]byte) error {
	errno := unix.Errno(-int32(native.Uint32(reply[unix.NLMSG_HDRLEN:])))
	if reply.kind() != unix.NLMSG_ERROR || errno == 0 {
		return nil
	}
	for _, piece := range pieces {
		for m := range messagesOf(piece) {
			if m.sequence() == reply.sequence() {
				kind, name := m.object()
				return &Rejection{errno, kind + " " + name}
			}
		}
	}
	return &Rejection{Errno: errno}
}
