package iptrestore

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

// Cost is what a Writer did between Lock and Unlock, failed writes included.
type Cost struct {
	Restores int            // runs of iptables-restore; 0 if nothing had to change
	Rules    map[string]int // rules written or deleted, by table
	Duration time.Duration  // of the restores
	CPU      time.Duration  // of the restores
	LockHold time.Duration  // 0 unless the Writer took the xtables lock itself
	TooLong  int            // restores that the kernel refused as too long, and that were split
	// Added says that a rule was added. Only that is costly on nft.
	Added bool
}

// session is the time between Lock and Unlock.
type session struct {
	*Writer
	lock     *os.File
	acquired time.Time
	cost     Cost
	// afterUnlock, if set, reads the kernel, which needs no lock.
	afterUnlock func()
}

// Lock reads what is unknown of the kernel and, on legacy, takes the xtables lock.
// A program calls it to build its write from the newest state once the wait is over;
// Apply, Collect and Try otherwise lock for themselves. If another program holds
// the lock for longer than patience, it returns an Error whose Cause is CauseLock.
func (w *Writer) Lock(ctx context.Context, patience time.Duration) error {
	if err := w.Load(ctx); err != nil {
		return err
	}
	w.session = &session{Writer: w, cost: Cost{Rules: map[string]int{}}}
	err := w.driver.begin(ctx, w.session, patience)
	if err != nil {
		w.Unlock()
	}
	return err
}

// Unlock follows a Lock that worked.
func (w *Writer) Unlock() Cost {
	s := w.session
	w.session = nil
	w.driver.end(s)
	if s.afterUnlock != nil {
		s.afterUnlock()
	}
	return s.cost
}

func (w *Writer) inSession(ctx context.Context, work func(*session) error) error {
	if w.session != nil {
		return work(w.session)
	}
	for patience := time.Second; ; patience = min(2*patience, time.Minute) {
		err := w.Lock(ctx, patience)
		if err == nil {
			defer w.Unlock()
			return work(w.session)
		}
		busy, ok := errors.AsType[*Error](err)
		if !ok || busy.Cause != CauseLock {
			return err
		}
		klog.FromContext(ctx).Info("Waiting for the xtables lock", "holder", busy.Holder.String())
	}
}

// Apply makes one attempt to write the chains and jumps that differ. A chain
// counts as written only after its commit, so after an error the next Apply has
// all the work that is left.
func (w *Writer) Apply(ctx context.Context) error {
	return w.inSession(ctx, func(s *session) error {
		if err := s.crossCheck(ctx, s.run(ctx, w.plan())); err != nil {
			return err
		}
		w.filterLast, s.afterUnlock = false, func() { w.learnSpellings(ctx) }
		return nil
	})
}

// FilterLast makes Apply, until it next succeeds, change the filter table only
// after all others. That is for taking over from something that serves packets
// untranslated: new rules in filter would stop those that nat does not take yet.
// A Last jump and its chains still go first, since what nat takes must pass the policy.
func (w *Writer) FilterLast() { w.filterLast = true }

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
	s.cost.TooLong++
	klog.FromContext(ctx).Info("The kernel refused a batch as too long; splitting batches", "rules", s.maxSize)
	return true
}

func (s *session) restore(ctx context.Context, steps []step) error {
	for _, st := range steps {
		s.watch.scan.outdate(st.chain)
	}
	start := time.Now()
	out, err := s.kernel.runRestore(ctx, command{stdin: render(steps), timeout: s.timeout(), lock: s.lock})
	s.cost.Restores++
	s.cost.Duration += time.Since(start)
	s.cost.CPU += out.cpu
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
	s.cost.Rules[st.chain.Table] += len(st.rules)
	s.cost.Added = s.cost.Added || st.action != deleteRules && len(st.rules) > 0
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
