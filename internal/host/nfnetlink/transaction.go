package nfnetlink

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// frameSize is that of the messages that open and close a transaction.
const frameSize = unix.NLMSG_HDRLEN + headerSize

// Refusal is the first error with which nf_tables has answered a transaction.
type Refusal struct {
	Errno unix.Errno
	// Sequence is that of the message at fault, or 0 if the fault is in no one message.
	Sequence uint32
}

func (r *Refusal) Error() string { return r.Errno.Error() }

func (r *Refusal) Unwrap() error { return r.Errno }

// MakeRoom asks for room for a transaction of that many bytes, and returns what
// there is. A user namespace gets no more than net.core.wmem_max allows.
func (c *Conn) MakeRoom(size int) (int, error) {
	const keptBack = 32 // by the kernel
	// An error would otherwise quote the whole message.
	if err := errors.Join(c.conn.SetOption(netlink.CapAcknowledge, true), c.conn.SetWriteBuffer(size)); err != nil {
		return 0, err
	}
	size, err := c.conn.WriteBuffer()
	return size - keptBack - 2*frameSize, err
}

// Generation returns the number that nf_tables raises with each commit that
// changes something, in any table of the network namespace.
func (c *Conn) Generation() (uint32, error) {
	reply, err := c.Get(Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, unix.AF_UNSPEC, 0), make([]byte, 256))
	if err != nil {
		return 0, fmt.Errorf("read the generation of nftables: %w", err)
	}
	return Attrs(Attributes(reply)).Uint32(unix.NFTA_GEN_ID), nil
}

func frame(kind uint16) []byte {
	b := make([]byte, frameSize)
	binary.NativeEndian.PutUint32(b, frameSize)
	binary.NativeEndian.PutUint16(b[4:], kind)
	binary.NativeEndian.PutUint16(b[6:], unix.NLM_F_REQUEST)
	binary.BigEndian.PutUint16(b[frameSize-2:], unix.NFNL_SUBSYS_NFTABLES)
	return b
}

// Transact sends encoded messages, which ask for no acknowledgement, to nf_tables
// as one transaction. Without commit the kernel checks them, and then undoes them.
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
			err = firstError(int(fd))
		}
	})
	return cmp.Or(closed, err)
}

// firstError empties a socket.
func firstError(fd int) error {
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
		case first == nil && n == len(reply) && binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR:
			if code := int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])); code != 0 {
				first = &Refusal{unix.Errno(-code), binary.NativeEndian.Uint32(reply[8:])}
			}
		}
	}
}

// Commit makes one change to nf_tables, on a socket of its own.
func Commit(change netlink.Message) error {
	change.Header.Length = uint32(unix.NLMSG_HDRLEN + len(change.Data))
	encoded, err := change.MarshalBinary()
	if err != nil {
		return err
	}
	conn, err := Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Transact([][]byte{encoded}, true)
}
