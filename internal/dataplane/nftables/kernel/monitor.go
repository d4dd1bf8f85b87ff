package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// Events is what other programs have done to a table.
type Events struct {
	// Lost says that the kernel has dropped events, which may have been about any table.
	Lost bool
	// Table says that the table itself was created, changed or Deleted.
	Table, Deleted bool
	Chains, Sets   map[string]bool
}

// Any reports whether the table is known to have changed.
func (e Events) Any() bool { return e.Table || len(e.Chains)+len(e.Sets) > 0 }

// monitor reads the kernel's stream of changes. It costs nothing while nobody
// writes, and a look at each message while a neighbour does.
type monitor struct {
	fd      int
	file    *os.File
	queries *nfnetlink.Conn
	done    chan struct{}

	mu     sync.Mutex
	events map[Table]*Events
	news   map[Table]chan struct{}
}

func newMonitor(ownPort uint32) (*monitor, error) {
	queries, err := nfnetlink.Dial()
	if err != nil {
		return nil, err
	}
	fd, _, err := socket()
	if err != nil {
		return nil, errors.Join(err, queries.Close())
	}
	m := &monitor{fd: fd, file: os.NewFile(uintptr(fd), "nftables events"), queries: queries, done: make(chan struct{}), events: map[Table]*Events{}, news: map[Table]chan struct{}{}}
	grow(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, 32<<20)
	// All events of a datagram come from one transaction, and name its sender.
	const portOffset = 12
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: portOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: binary.BigEndian.Uint32(native.AppendUint32(nil, ownPort)), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: math.MaxUint32},
	}
	err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
	go m.run()
	if err = errors.Join(err, m.membership(unix.NETLINK_ADD_MEMBERSHIP)); err != nil {
		return nil, errors.Join(fmt.Errorf("listen for changes to nftables: %w", err), m.close())
	}
	return m, nil
}

func (m *monitor) membership(option int) error {
	return unix.SetsockoptInt(m.fd, unix.SOL_NETLINK, option, unix.NFNLGRP_NFTABLES)
}

func (m *monitor) close() error {
	err := errors.Join(m.file.Close(), m.queries.Close())
	<-m.done
	return err
}

func (m *monitor) run() {
	defer close(m.done)
	buffer := make([]byte, 64<<10)
	for {
		switch n, err := m.file.Read(buffer); {
		case err == nil:
			m.record(buffer[:n])
		case errors.Is(err, os.ErrClosed):
			return
		default:
			m.lose()
		}
	}
}

func (m *monitor) record(datagram []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for event := range messagesOf(datagram) {
		in := event.attributes().Get(unix.NFTA_TABLE_NAME)
		for table, e := range m.events {
			if len(in) == len(table.Name)+1 && string(in[:len(table.Name)]) == table.Name && event.protocol() == nfnetlink.Protocol(table.Family) {
				if !e.Any() {
					m.announce(table)
				}
				e.add(event)
			}
		}
	}
}

// announce waits a moment, for the rest of a transaction's events.
func (m *monitor) announce(table Table) {
	news := m.news[table]
	time.AfterFunc(50*time.Millisecond, func() {
		select {
		case news <- struct{}{}:
		default:
		}
	})
}

func (e *Events) add(event message) {
	if e.Chains == nil {
		e.Chains, e.Sets = map[string]bool{}, map[string]bool{}
	}
	switch kind, name := event.object(); kind {
	case kindTable:
		e.Table, e.Deleted = true, e.Deleted || event.kind()&0xff != unix.NFT_MSG_NEWTABLE
	case kindChain:
		e.Chains[name] = true
	case kindSet:
		e.Sets[name] = true
	}
}

func (m *monitor) lose() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range m.events {
		e.Lost = true
	}
}

// pause stops listening. The ruleset's generation then tells whether anyone
// else has committed until resume is called.
func (m *monitor) pause() (resume func(transactions int, succeeded bool)) {
	before, err := m.generation()
	err = errors.Join(err, m.membership(unix.NETLINK_DROP_MEMBERSHIP))
	return func(transactions int, succeeded bool) {
		joinErr := m.membership(unix.NETLINK_ADD_MEMBERSHIP)
		after, readErr := m.generation()
		if !succeeded {
			transactions--
		}
		if errors.Join(err, joinErr, readErr) != nil || after-before > uint32(transactions) {
			m.lose()
		}
	}
}

func (m *monitor) generation() (uint32, error) {
	reply, err := m.queries.Get(nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, unix.NFT_MSG_GETGEN, unix.AF_UNSPEC, 0), make([]byte, 256))
	return nfnetlink.Attrs(nfnetlink.Attributes(reply)).Uint32(unix.NFTA_GEN_ID), err
}

// Watch starts the record of a table's Events. The channel receives when there are some.
func (s *Session) Watch(table Table) <-chan struct{} {
	m := s.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	m.events[table], m.news[table] = &Events{}, make(chan struct{}, 1)
	return m.news[table]
}

// Events returns what has happened to a watched table since the last call.
func (s *Session) Events(table Table) (events Events) {
	m := s.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	events, *m.events[table] = *m.events[table], Events{}
	return events
}
