package nfnetlink

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// frameSize is that of the messages that open and close a transaction.
const frameSize = unix.NLMSG_HDRLEN + headerSize

// Rejection is the first error with which nf_tables has answered a transaction.
type Rejection struct {
	Errno unix.Errno
	// Object is such as "chain services". It is empty if the fault is in no one message.
	Object string
}

func (r *Rejection) Error() string {
	return fmt.Sprintf("nftables rejects %s: %v", cmp.Or(r.Object, "the transaction"), r.Errno)
}

func (r *Rejection) Unwrap() error { return r.Errno }

// MakeRoom asks for room for a transaction of that many bytes, and returns what
// there is. A user namespace gets no more than net.core.wmem_max allows.
func (c *Conn) MakeRoom(size int) (int, error) {
	const keptBack = 32 // by the kernel
	if err := c.Open(); err != nil {
		return 0, err
	}
	// An error would otherwise quote the whole message.
	if err := errors.Join(c.conn.SetOption(netlink.CapAcknowledge, true), c.conn.SetWriteBuffer(size)); err != nil {
		return 0, err
	}
	size, err := c.conn.WriteBuffer()
	return size - keptBack - 2*frameSize, err
}

// aside counts this process's calls of CommitAside.
var aside struct {
	sync.RWMutex
	commits uint32
}

// CommitAside is Transact for a table that those who watch the Generation need not
// care about.
func (c *Conn) CommitAside(messages [][]byte) error {
	aside.Lock()
	defer aside.Unlock()
	changed, err := c.commit(messages)
	if changed {
		aside.commits++
	}
	return err
}

// Commit is Transact, and reports whether the Generation has grown. It stays if nothing changes.
func (c *Conn) Commit(messages [][]byte) (changed bool, err error) {
	aside.RLock()
	defer aside.RUnlock()
	return c.commit(messages)
}

func (c *Conn) commit(messages [][]byte) (changed bool, err error) {
	before, err := c.generation()
	if err != nil {
		return false, err
	}
	if err := c.Transact(messages, true); err != nil {
		return false, err
	}
	after, err := c.generation()
	return err == nil && after != before, nil
}

// Generation returns a number that grows with each commit that changes something,
// in any table of the network namespace, except by CommitAside.
func (c *Conn) Generation() (uint32, error) {
	aside.RLock()
	defer aside.RUnlock()
	generation, err := c.generation()
	return generation - aside.commits, err
}

func (c *Conn) generation() (uint32, error) {
	reply, err := c.Get(Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, unix.AF_UNSPEC, 0), make([]byte, 256))
	if err != nil {
		return 0, fmt.Errorf("read the generation of nftables: %w", err)
	}
	return reply.Uint32(unix.NFTA_GEN_ID), nil
}

func frame(kind uint16) []byte {
	b := make([]byte, frameSize)
	native.PutUint32(b, frameSize)
	native.PutUint16(b[4:], kind)
	native.PutUint16(b[6:], unix.NLM_F_REQUEST)
	binary.BigEndian.PutUint16(b[frameSize-2:], unix.NFNL_SUBSYS_NFTABLES)
	return b
}

// Transact sends the messages of Encoders to nf_tables as one transaction, after
// MakeRoom. Without commit the kernel checks them, and then undoes them.
func (c *Conn) Transact(messages [][]byte, commit bool) error {
	buffers := slices.Concat([][]byte{frame(unix.NFNL_MSG_BATCH_BEGIN)}, messages)
	if commit {
		buffers = append(buffers, frame(unix.NFNL_MSG_BATCH_END))
	}
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return err
	}
	// The kernel has finished when the system call returns.
	closed := raw.Control(func(fd uintptr) {
		_, err = unix.SendmsgBuffers(int(fd), buffers, nil, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}, 0)
		if err == nil {
			err = firstError(int(fd), messages)
		}
	})
	return cmp.Or(closed, err)
}

// firstError empties a socket.
func firstError(fd int, sent [][]byte) error {
	var first, overflow error
	for reply := make([]byte, frameSize); ; {
		n, err := unix.Read(fd, reply)
		switch {
		case errors.Is(err, unix.ENOBUFS): // The first errors are still there.
			overflow = err
		case errors.Is(err, unix.EAGAIN):
			return cmp.Or(first, overflow)
		case err != nil:
			return err
		case first == nil && n == len(reply) && native.Uint16(reply[4:]) == unix.NLMSG_ERROR:
			if code := int32(native.Uint32(reply[unix.NLMSG_HDRLEN:])); code != 0 {
				first = &Rejection{unix.Errno(-code), objectOf(sent, native.Uint32(reply[8:]))}
			}
		}
	}
}

// objectOf returns the table, chain or set that one of the messages is about.
func objectOf(sent [][]byte, sequence uint32) string {
	for _, m := range sent {
		for len(m) > 0 && native.Uint32(m[8:]) != sequence {
			m = m[native.Uint32(m):]
		}
		if len(m) == 0 {
			continue
		}
		switch a := Attrs(m[frameSize:native.Uint32(m)]); native.Uint16(m[4:]) & 0xff {
		case unix.NFT_MSG_NEWTABLE, unix.NFT_MSG_DELTABLE:
			return "table " + a.Name(unix.NFTA_TABLE_NAME)
		case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
			return "chain " + a.Name(unix.NFTA_CHAIN_NAME)
		case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
			return "chain " + a.Name(unix.NFTA_RULE_CHAIN)
		default:
			return "set " + a.Name(unix.NFTA_SET_NAME)
		}
	}
	return ""
}
