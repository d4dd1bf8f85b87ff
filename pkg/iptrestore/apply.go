package iptrestore

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

// Result describes a write, also one that failed.
type Result struct {
	Restores int            // runs of iptables-restore; 0 if nothing had to change
	Chains   int            // chains changed
	Rules    map[string]int // rules written or deleted, by table
	Duration time.Duration  // of the restores
	CPU      time.Duration  // of the restores
	LockWait time.Duration
	LockHold time.Duration
	TooLong  int       // restores that the kernel refused as too long, and that were split
	RetryAt  time.Time // after a failure, the end of its backoff
	// Pinned lists chains that Collect emptied but could not delete, because
	// another program's rule jumps to them. Each is reported once.
	Pinned []Chain
}

// session is one Apply, Collect or Try: one hold of the lock.
type session struct {
	*Writer
	lock   *os.File
	result Result
	added  bool // whether a rule was added: only that is costly on nft
}

// Apply makes one attempt to write the chains and jumps that differ. It calls
// prepare, if not nil, once it has the lock: Set and Delete calls made there
// go into this write. A chain counts as written only after its commit, so
// after an error the next Apply has all the work that is left.
func (w *Writer) Apply(ctx context.Context, prepare func()) (Result, error) {
	result, err := w.inSession(ctx, func(s *session) error {
		if prepare != nil {
			prepare()
		}
		return s.crossCheck(ctx, s.run(ctx, w.plan()))
	})
	if w.retry.record(ctx, err); err == nil {
		w.filterLast = false
		w.learnSpellings(ctx)
	} else {
		result.RetryAt = w.NotBefore()
	}
	return result, err
}

// FilterLast makes Apply, until it next succeeds, change the filter table only
// after all others. That is for taking over from something that serves packets
// untranslated: new rules in filter would stop those that nat does not take yet.
func (w *Writer) FilterLast() { w.filterLast = true }

func (w *Writer) inSession(ctx context.Context, work func(*session) error) (Result, error) {
	s := &session{Writer: w, result: Result{Rules: map[string]int{}}}
	if err := w.Load(ctx); err != nil {
		return s.result, err
	}
	err := w.driver.runSession(ctx, s, work)
	return s.result, err
}

// givesWay reports whether a Collect or Try should leave its turn to the changes that
// came while it awaited the lock.
func (s *session) givesWay() bool {
	const longWait = 100 * time.Millisecond
	s.gaveWay = !s.gaveWay && s.result.LockWait > longWait && !s.Dirty() && s.config.Pending != nil && s.config.Pending()
	return s.gaveWay
}

func (w *Writer) logHolder(ctx context.Context, waited time.Duration) Holder {
	holder, _ := LockHolder(w.config.Lock.path)
	klog.FromContext(ctx).Info("Waiting for the xtables lock", "holder", holder.String(), "waited", waited.Round(time.Millisecond))
	return holder
}

// run carries out steps in order, in as few restores as the backend bears.
func (s *session) run(ctx context.Context, steps []step) error {
	for len(steps) > 0 {
		n := s.driver.fit(steps, s.maxSize)
		if n == 0 {
			parts, err := s.split(steps[0])
			if err != nil {
				return err
			}
			steps = append(parts, steps[1:]...)
			continue
		}
		err := s.restore(ctx, steps[:n])
		if CauseOf(err) == CauseTooLong && s.shrink(ctx, steps[:n]) {
			continue
		}
		if err != nil {
			// An earlier table of the input may have committed, or all of a
			// restore that was killed.
			for _, failed := range steps[:n] {
				s.unread[failed.chain.Table] = true
			}
			return err
		}
		steps = steps[n:]
	}
	return nil
}

// shrink halves the size of restores. In a user namespace iptables cannot
// enlarge its netlink buffer, which then holds some hundreds of rules.
func (s *session) shrink(ctx context.Context, refused []step) bool {
	const minSize = 4 // Below this, splitting stops helping.
	size := 0
	for _, st := range refused {
		size += st.size()
	}
	if size/2 < minSize || size/2 >= s.maxSize {
		return false
	}
	s.maxSize = size / 2
	s.result.TooLong++
	klog.FromContext(ctx).Info("The kernel refused a batch as too long; splitting batches", "rules", s.maxSize)
	return true
}

func (s *session) restore(ctx context.Context, steps []step) error {
	for _, st := range steps {
		s.watch.scan.outdate(st.chain)
	}
	start := time.Now()
	out, err := s.kernel.runRestore(ctx, command{stdin: render(steps), timeout: s.timeout(), lock: s.lock})
	s.result.Restores++
	s.result.Duration += time.Since(start)
	s.result.CPU += out.cpu
	if CauseOf(err) == CauseTimeout {
		s.timeouts++
	}
	if err != nil {
		return err
	}
	s.timeouts = 0
	for _, st := range steps {
		s.confirm(st)
	}
	return nil
}

// timeout allows for the size of the tables, and doubles after each time-out
// so that a node that is merely slow still gets through.
func (w *Writer) timeout() time.Duration {
	const perRule, maxDoublings = 100 * time.Microsecond, 4
	limit := w.baseTimeout
	for rules := range maps.Values(w.rules) {
		limit += time.Duration(rules) * perRule
	}
	return limit << min(w.timeouts, maxDoublings)
}

// confirm records a step that has committed.
func (s *session) confirm(st step) {
	s.result.Chains++
	s.result.Rules[st.chain.Table] += len(st.rules)
	s.added = s.added || st.action != deleteRules && len(st.rules) > 0
	have := s.have[st.chain]
	switch st.action {
	case insertJump:
		delete(s.missing, Jump{st.chain, st.rules[0], st.place.last})
		return
	case create:
		s.foreign[st.chain] = true
		return
	case replace:
		s.have[st.chain] = confirmed{rules: st.rules}
	case appendRules:
		s.have[st.chain] = confirmed{rules: slices.Concat(have.rules, st.rules), saved: have.saved}
	case deleteRules:
		s.have[st.chain] = confirmed{rules: without(have.rules, st.rules)}
	case remove:
		delete(s.have, st.chain)
		s.garbage.gone++
	}
	s.reclassify(st.chain)
}
