package iptrestore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/budget"
)

// Config says what belongs to a Writer.
type Config struct {
	// Owned lists, by table, the Writer's chains: whole names, and prefixes that
	// end in "*". It deletes any such chain that it was not given. It also names
	// its short-lived helper chains after a table's first prefix, so a table
	// needs one for Try, and for chains too long for one netlink batch.
	Owned map[string][]string
	// Jumps lead into the Writer's chains, and are inserted in this order. One
	// may lead to a chain that is not Owned, which is then created if missing.
	Jumps []Jump
	// Lock is used on legacy. The default is a new Lock on LockPath().
	Lock *Lock
}

// Writer makes the kernel's chains equal to the chains that it is given. It is
// not safe for concurrent use.
type Writer struct {
	kernel *Kernel
	driver driver
	config Config
	tables []string

	want    map[Chain][]string
	have    map[Chain]confirmed
	dirty   map[Chain]bool // wanted, and maybe not as the kernel has it
	garbage garbage
	rules   map[string]int // wanted, by table

	unread      map[string]bool // tables whose state is unknown
	missing     map[Jump]bool
	places      map[Jump]place   // of the Last jumps, as last read
	foreign     map[Chain]bool   // the jump targets that are not ours, if they exist
	maxSize     int              // of one restore; lowered when the kernel says so
	timeouts    int              // in a row
	baseTimeout time.Duration    // for a restore on empty tables
	filterLast  bool             // see FilterLast
	session     *session         // between Lock and Unlock
	tryChains   map[string]Chain // by table, the helper chain of Try
	watch       watchState
}

// confirmed is a chain as the kernel is known to have it.
type confirmed struct {
	rules []string
	// saved is true if rules is text that iptables printed and not text that we
	// wrote. Such text is never sent back: printing can lose parts of a rule.
	saved bool
	// spelling is the digest of how iptables prints rules, if that differs.
	spelling uint64
}

// NewWriter returns a Writer that wants no chains yet. It does not touch the
// kernel: give it all chains before the first Apply, which deletes the rest.
func NewWriter(kernel *Kernel, config Config) (*Writer, error) {
	if config.Lock == nil {
		config.Lock = NewLock(LockPath())
	}
	w := &Writer{
		kernel: kernel, driver: drivers[kernel.backend](kernel), config: config,
		tables: slices.Sorted(maps.Keys(config.Owned)),
		want:   map[Chain][]string{}, have: map[Chain]confirmed{}, dirty: map[Chain]bool{}, garbage: newGarbage(),
		rules: map[string]int{}, unread: map[string]bool{}, missing: map[Jump]bool{}, foreign: map[Chain]bool{},
		tryChains: map[string]Chain{}, places: map[Jump]place{},
		maxSize: nftChunkSize, baseTimeout: 10 * time.Second,
		watch: watchState{
			edited: map[Chain]uint64{}, lastRead: map[string]tableRead{}, compared: make(chan struct{}, 1),
		},
	}
	for _, table := range w.tables {
		if !chainName.MatchString(table) {
			return nil, fmt.Errorf("%q is not the name of a table", table)
		}
		w.unread[table] = true
	}
	for _, j := range config.Jumps {
		if !w.unread[j.From.Table] || !chainName.MatchString(j.From.Name) || j.target().Name == "" ||
			checkRules([]string{j.Rule}) != nil {
			return nil, fmt.Errorf("jump %q from %v: want one line that ends in -j CHAIN, in a table of Owned", j.Rule,
				j.From)
		}
	}
	return w, nil
}

// Owns reports whether a chain is among the Owned.
func (c Config) Owns(chain Chain) bool {
	for _, pattern := range c.Owned[chain.Table] {
		prefix, ok := strings.CutSuffix(pattern, "*")
		if chain.Name == pattern || ok && strings.HasPrefix(chain.Name, prefix) {
			return chainName.MatchString(chain.Name)
		}
	}
	return false
}

// Set gives the rules that a chain should have. The Writer keeps the slice,
// which must not be changed afterwards. After an error nothing has changed.
func (w *Writer) Set(chain Chain, rules []string) error {
	old, wanted := w.want[chain]
	if wanted && slices.Equal(old, rules) {
		return nil
	}
	if !wanted && !w.config.Owns(chain) {
		return fmt.Errorf("chain %q of table %q is not a valid name in Owned", chain.Name, chain.Table)
	}
	if err := checkRules(rules); err != nil {
		return fmt.Errorf("chain %v: %w", chain, err)
	}
	w.want[chain] = rules
	w.rules[chain.Table] += len(rules) - len(old)
	w.reclassify(chain)
	return nil
}

// Delete says that a chain is no longer wanted. Collect removes it.
func (w *Writer) Delete(chain Chain) {
	w.rules[chain.Table] -= len(w.want[chain])
	delete(w.want, chain)
	w.reclassify(chain)
}

// reclassify marks a chain as dirty, garbage or neither, after either side changed.
func (w *Writer) reclassify(chain Chain) {
	want, wanted := w.want[chain]
	have, exists := w.have[chain]
	equal := wanted && exists && slices.Equal(want, have.rules)
	if equal {
		w.have[chain] = confirmed{rules: want, spelling: have.spelling} // One copy of the text.
	}
	mark(w.dirty, chain, wanted && !equal)
	w.garbage.update(chain, exists && !wanted, len(have.rules) > 0)
}

func mark[K comparable](set map[K]bool, key K, member bool) {
	if member {
		set[key] = true
	} else {
		delete(set, key)
	}
}

// Confirmed returns a chain's rules as they were last written or read.
func (w *Writer) Confirmed(chain Chain) ([]string, bool) {
	have, ok := w.have[chain]
	return have.rules, ok
}

// RuleCount returns the number of rules wanted in a table.
func (w *Writer) RuleCount(table string) int { return w.rules[table] }

// ConfirmedCount returns the number of rules in the Writer's chains of a table,
// as they were last written or read.
func (w *Writer) ConfirmedCount(table string) (count int) {
	for chain, have := range w.have {
		if chain.Table == table {
			count += len(have.rules)
		}
	}
	return count
}

// Dirty reports whether Apply has anything to do.
func (w *Writer) Dirty() bool { return len(w.dirty)+len(w.missing)+len(w.unread) > 0 }

// Converge writes until the kernel has the wanted chains and no others,
// retrying with backoff. A chain that another program jumps to is left empty.
//
// It gives up when ctx ends, and then returns the last failure too. It gives up
// at once on a rule that cannot load, with an error whose Cause is CauseRejected.
// That takes two attempts, since a first may fail on another program's flush.
func (w *Writer) Converge(ctx context.Context) error {
	var previous, last error
	retry := budget.Backoff{First: 100 * time.Millisecond, Last: 15 * time.Second}
	for w.Dirty() || w.garbage.collectable() {
		write := w.Collect
		if w.Dirty() {
			write = w.Apply
		}
		err := write(ctx)
		if ctx.Err() != nil {
			return errors.Join(ctx.Err(), last)
		}
		if sameRejection(previous, err) {
			return err
		}
		previous, last = err, cmp.Or(err, last)
		if err != nil {
			retry.Fail()
			budget.Sleep(ctx, time.Until(retry.Until))
		}
	}
	return nil
}
