package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

const (
	// maxObjects bounds a transaction. While any program on the machine listens to
	// nftables events, the kernel holds 8 KiB for each object until the commit ends.
	maxObjects = 12_000
	// maxPieces is what one system call can take, less the two frames: about 50 MB.
	maxPieces = 1022
)

// Session writes tables. Both families share one, since they share the ruleset's
// generation, from which it tells its own commits from those of other programs.
type Session struct {
	mu    sync.Mutex // The kernel takes one transaction at a time anyway.
	conn  nfnetlink.Conn
	limit int    // of one transaction, in bytes
	own   uint32 // commits that have raised the generation
	aside bool
}

// Dial opens a Session in the calling thread's network namespace. With a
// sendBuffer of 0 it takes the largest that the kernel allows.
func Dial(sendBuffer int) (s *Session, err error) {
	s = &Session{}
	s.limit, err = s.conn.MakeRoom(cmp.Or(sendBuffer, 64<<20))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open a netfilter socket: %w", err), s.Close())
	}
	return s, nil
}

// DialAside opens a Session for tables that no data plane owns: see nfnetlink.Conn.CommitAside.
func DialAside() (*Session, error) {
	s, err := Dial(0)
	if err == nil {
		s.aside = true
	}
	return s, err
}

// Close closes the socket.
func (s *Session) Close() error { return s.conn.Close() }

// ForeignCommits returns a number that changes when another program commits, to any table.
func (s *Session) ForeignCommits() (uint32, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	generation, err := s.conn.Generation()
	return generation - s.own, err
}

// Commit writes a Batch in one transaction or, if it is large, in several. It
// returns the number that were sent.
func (s *Session) Commit(b *Batch) (transactions int, err error) {
	pieces, err := s.piecesOf(b)
	for ; len(pieces) > 0 && err == nil; transactions++ {
		n := s.fitting(pieces, b.Atomic)
		err, pieces = s.commit(pieces[:n]), pieces[n:]
	}
	return transactions, err
}

func (s *Session) commit(pieces []piece) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.aside {
		return explain(s.conn.CommitAside(buffersOf(pieces)))
	}
	changed, err := s.conn.Commit(buffersOf(pieces))
	if changed { // To count any other would hide a commit of another program.
		s.own++
	}
	return explain(err)
}

// Try has the kernel check a Batch, and then undo it. It changes nothing. Of a
// Batch that does not fit one transaction it checks the start, and says so.
func (s *Session) Try(b *Batch) (whole bool, err error) {
	pieces, err := s.piecesOf(b)
	if err != nil {
		return true, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.fitting(pieces, true) // What is undone makes no events.
	return n == len(pieces), explain(s.conn.Transact(buffersOf(pieces[:n]), false))
}

// piecesOf returns a Batch's pieces, if each of them can be sent.
func (s *Session) piecesOf(b *Batch) ([]piece, error) {
	pieces := b.all()
	for _, p := range pieces {
		if len(p.data) > s.limit {
			return nil, fmt.Errorf("%d bytes of rules must go to nftables together, and the socket takes %d; "+
				"in a user namespace, raise the machine's net.core.wmem_max: %w", len(p.data), s.limit, unix.EMSGSIZE)
		}
	}
	return pieces, b.err
}

// fitting returns how many pieces go into the next transaction: at least one.
func (s *Session) fitting(pieces []piece, atomic bool) int {
	size, objects := 0, 0
	for i, p := range pieces {
		size, objects = size+len(p.data), objects+p.objects
		if i > 0 && (size > s.limit || i == maxPieces || !atomic && (objects > maxObjects || pieces[i-1].last)) {
			return i
		}
	}
	return len(pieces)
}

func buffersOf(pieces []piece) [][]byte {
	buffers := make([][]byte, len(pieces))
	for i, p := range pieces {
		buffers[i] = p.data
	}
	return buffers
}

func explain(err error) error {
	if _, rejected := errors.AsType[*nfnetlink.Rejection](err); err != nil && !rejected {
		return fmt.Errorf("send a transaction to nftables: %w", err)
	}
	return err
}

// ContentAtFault reports whether a transaction failed for what it held. A lack of
// memory or of the capability is the node's trouble, whichever message meets it.
func ContentAtFault(err error) bool {
	r, rejected := errors.AsType[*nfnetlink.Rejection](err)
	if !rejected {
		return errors.Is(err, unix.EMSGSIZE)
	}
	return r.Errno != unix.ENOMEM && r.Errno != unix.ENOBUFS && (r.Errno != unix.EPERM || r.Object != "")
}
