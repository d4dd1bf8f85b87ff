package iptrestore

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"
)

// HasGarbage reports whether Collect has anything to do now.
func (w *Writer) HasGarbage() bool {
	return len(w.garbage) > len(w.pinned) || len(w.pinned) > 0 && time.Now().After(w.pinnedAt)
}

// Collect deletes chains that are no longer wanted; on nft one chunk of them,
// so that changes need not wait for thousands. It is apart from Apply because
// another program's jump makes a deletion fail, and that must not hold up live
// changes. It does nothing while the Writer is Dirty.
func (w *Writer) Collect(ctx context.Context) (Result, error) {
	result, err := w.inSession(ctx, func(s *session) error {
		if w.Dirty() {
			return nil
		}
		return s.collect(ctx)
	})
	return result, w.settle(ctx, err)
}

func (s *session) collect(ctx context.Context) error {
	retrying := time.Now().After(s.pinnedAt)
	var flush, drop []step
	for _, chain := range slices.SortedFunc(maps.Keys(s.garbage), compareChains) {
		if len(s.have[chain].rules) > 0 {
			flush = append(flush, step{chain: chain, action: replace})
		}
		if retrying || !s.pinned[chain] {
			drop = append(drop, step{chain: chain, action: remove})
		}
	}
	// Garbage jumps to garbage, so all of it is emptied before any is deleted.
	if s.kernel.backend == NFT {
		if len(flush) > nftChunkChains {
			return s.run(ctx, flush[:nftChunkChains])
		}
		// Older kernels count a jump that is removed in the same commit.
		if err := s.run(ctx, flush); err != nil {
			return err
		}
		flush, drop = nil, drop[:min(len(drop), nftChunkChains)]
	}
	for _, table := range s.tables {
		other := func(st step) bool { return st.chain.Table != table }
		if err := s.drop(ctx, slices.DeleteFunc(slices.Clone(flush), other), slices.DeleteFunc(slices.Clone(drop), other)); err != nil {
			return err
		}
	}
	if len(s.pinned) == 0 {
		s.pinnedRetry.reset()
	} else if retrying {
		s.pinnedAt = time.Now().Add(s.pinnedRetry.next())
	}
	return nil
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
	drop = slices.DeleteFunc(slices.Clone(drop), func(st step) bool { return !s.garbage[st.chain] })
	named := slices.IndexFunc(drop, func(st step) bool { return st.chain.Name == failure.Chain })
	switch {
	case len(steps) == 1 && len(drop) == 1:
		s.pin(drop[0].chain)
		return nil
	case named >= 0:
		drop[0], drop[named] = drop[named], drop[0]
		return errors.Join(s.drop(ctx, nil, drop[:1]), s.drop(ctx, nil, drop[1:]))
	}
	return errors.Join(s.drop(ctx, nil, drop[:len(drop)/2]), s.drop(ctx, nil, drop[len(drop)/2:]))
}

func (s *session) pin(chain Chain) {
	if !s.pinned[chain] {
		s.pinned[chain] = true
		s.result.Pinned = append(s.result.Pinned, chain)
	}
}
