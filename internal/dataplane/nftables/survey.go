package nftables

import (
	"maps"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/host/cputime"
	"github.com/sluice/sluice/internal/wakeup"
)

// survey is the long part of a comparison. It reads the whole table on a goroutine of
// its own, since one large set would hold up a write for tens of milliseconds.
//
// It compares with a copy of the mirror, which writes outdate meanwhile. So what it
// finds is only suspect, and has to be read again between two writes.
type survey struct {
	stopped atomic.Bool
	done    chan struct{}

	// The rest belongs to the goroutine until done is closed.
	mirror   *mirror
	listing  changes // what the lists of chains and sets show
	contents changes
	cost     time.Duration
	err      error
}

// startSurvey has the use of the reader until it is done. It then wakes ready.
func startSurvey(m *mirror, reader *kernel.Reader, ready chan struct{}) *survey {
	s := &survey{
		done: make(chan struct{}), listing: newChanges(), contents: newChanges(),
		mirror: &mirror{layout: m.layout, reader: reader, chains: maps.Clone(m.chains), sets: maps.Clone(m.sets)},
	}
	go func() {
		s.cost = cputime.Of(func() { s.err = s.read() })
		close(s.done)
		wakeup.Send(ready)
	}()
	return s
}

func (s *survey) read() error {
	m := s.mirror
	if err := m.compareListing(&s.listing); err != nil {
		return err
	}
	for name := range m.chains {
		if err := m.compareChain(name, s.contents); err != nil || s.stopped.Load() {
			return err
		}
	}
	for name := range m.sets {
		if err := m.compareSet(name, s.contents); err != nil || s.stopped.Load() {
			return err
		}
	}
	return nil
}

func (s *survey) isDone() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// stop returns once the reader is free.
func (s *survey) stop() {
	s.stopped.Store(true)
	<-s.done
}

// renewSamples gives a mirror's sets the samples that they may have lost.
func (s *survey) renewSamples(m *mirror) {
	for name, read := range s.mirror.sets {
		if known, ok := m.sets[name]; ok && known.sample == "" && known.setDigest == read.setDigest {
			m.sets[name] = read
		}
	}
}
