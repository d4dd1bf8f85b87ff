package iptrestore

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/sluice/sluice/internal/budget"
	"github.com/sluice/sluice/internal/shrink"
)

// garbage is the chains that are in the kernel and not wanted.
type garbage struct {
	all    map[Chain]bool
	filled map[Chain]bool // those that still have rules
	pinned map[Chain]bool // those that another program still jumps to
	gone   shrink.Deletions
	retry  budget.Backoff // of the pinned chains
}

func newGarbage() garbage {
	return garbage{all: map[Chain]bool{}, filled: map[Chain]bool{}, pinned: map[Chain]bool{}}
}

func (g *garbage) update(chain Chain, unwanted, filled bool) {
	mark(g.all, chain, unwanted)
	mark(g.filled, chain, unwanted && filled)
	if !unwanted {
		delete(g.pinned, chain)
	}
}

func (g *garbage) collectable() bool { return len(g.all) > len(g.pinned) || len(g.filled) > 0 }

// GarbageAt says from when on Collect has work, or false if it has none.
func (w *Writer) GarbageAt() (time.Time, bool) {
	if w.garbage.collectable() {
		return time.Time{}, !w.Dirty()
	}
	return w.garbage.retry.Until, len(w.garbage.pinned) > 0 && !w.Dirty()
}

// Collect deletes chains that are no longer wanted; on nft one chunk of them,
// so that changes need not wait for thousands. It is apart from Apply because
// another program's jump makes a deletion fail, and that must not hold up live
// changes. It does nothing while the Writer is Dirty.
func (w *Writer) Collect(ctx context.Context) error {
	g := &w.garbage
	err := w.inSession(ctx, func(s *session) error {
		switch {
		case w.Dirty():
			return nil
		case g.collectable():
			return w.driver.collect(ctx, s)
		}
		return s.retryPinned(ctx)
	})
	// A takeover can find many times our own number of chains.
	if len(g.all) == 0 && g.gone.Due(len(w.have)) {
		w.want, w.have, w.dirty, w.garbage = shrink.Map(w.want), shrink.Map(w.have), shrink.Map(w.dirty), newGarbage()
	}
	return err
}

// stepsFor returns a step for each of up to limit chains that are not in except.
func stepsFor(a action, chains, except map[Chain]bool, limit int) []step {
	var steps []step
	for chain := range chains {
		if len(steps) == limit {
			break
		}
		if !except[chain] {
			steps = append(steps, step{chain: chain, action: a})
		}
	}
	slices.SortFunc(steps, func(a, b step) int { return compareChains(a.chain, b.chain) })
	return steps
}

// dropByTable calls drop for each table.
func (s *session) dropByTable(ctx context.Context, flush, drop []step) error {
	for _, table := range s.tables {
		inTable := func(st step) bool { return st.chain.Table == table }
		if err := s.drop(ctx, filter(flush, inTable), filter(drop, inTable)); err != nil {
			return err
		}
	}
	return nil
}

// retryPinned tries one of the pinned chains.
func (s *session) retryPinned(ctx context.Context) error {
	g := &s.garbage
	steps := stepsFor(remove, g.pinned, nil, 1)
	err := s.run(ctx, steps)
	if CauseOf(err) == CauseRejected {
		g.retry.Fail()
		delete(s.unread, steps[0].chain.Table) // A refused commit has changed nothing.
		return nil
	}
	return err
}

// drop empties and deletes chains of one table, and singles out those that the
// kernel will not delete.
func (s *session) drop(ctx context.Context, flush, drop []step) error {
	if len(flush)+len(drop) == 0 {
		return nil
	}
	steps := slices.Concat(flush, drop)
	err := s.run(ctx, steps)
	failure, ok := errors.AsType[*Error](err)
	if !ok || failure.Cause != CauseRejected || len(drop) == 0 {
		return err
	}
	// The chain may also be gone already, or have been refilled.
	if err := s.Load(ctx); err != nil || s.Dirty() {
		return err
	}
	if err := s.run(ctx, flush); err != nil {
		return err
	}
	drop = filter(drop, func(st step) bool { return s.garbage.all[st.chain] })
	named := slices.IndexFunc(drop, func(st step) bool { return st.chain.Name == failure.Chain })
	switch {
	case len(steps) == 1 && len(drop) == 1:
		g, chain := &s.garbage, drop[0].chain
		g.pinned[chain], g.retry = true, budget.Backoff{First: time.Second, Last: time.Minute}
		g.retry.Fail()
		klog.FromContext(ctx).Error(nil,
			"Emptied an unused chain but cannot delete it, because another program's rule jumps to it",
			"chain", chain.String())
		return nil
	case named >= 0:
		drop[0], drop[named] = drop[named], drop[0]
		return errors.Join(s.drop(ctx, nil, drop[:1]), s.drop(ctx, nil, drop[1:]))
	}
	return errors.Join(s.drop(ctx, nil, drop[:len(drop)/2]), s.drop(ctx, nil, drop[len(drop)/2:]))
}
