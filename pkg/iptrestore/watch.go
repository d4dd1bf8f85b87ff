package iptrestore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/wakeup"
)

// watchState is what a Writer remembers between looks at the kernel.
type watchState struct {
	found    []Drift
	edited   map[Chain]uint64     // digests of chains found edited; see learnSpellings
	lastRead map[string]tableRead // by table

	requested bool  // a full comparison is wanted
	scan      *scan // the one in progress
	err       error // of the last scan
	compared  chan struct{}
}

// tableRead says when a whole table was read, and what that cost.
type tableRead struct {
	at   time.Time
	cost time.Duration
}

// check is one look at a table.
type check struct {
	table string
	// expected, if not nil, limits the look to these chains, and to the jumps in
	// expectedJumps. Damage is rarely to one chain alone, so any difference still
	// has the whole table read.
	expected      map[string]confirmed
	expectedJumps map[Jump]bool // whether each is present
}

// scan is a run of checks, on a goroutine of its own. That uses nothing
// of the Writer but its kernel and its config.
type scan struct {
	checks []check
	full   bool // it is a requested comparison
	cancel context.CancelFunc
	done   chan struct{} // closed once the results are set

	tables map[string]snapshot // those that were read whole
	err    error

	mu sync.Mutex
	// outdated has the chains that the Writer has written since the scan began,
	// and with an empty name the tables that it has read itself.
	outdated map[Chain]bool
}

// outdate says that the scan, if there is one, must not be believed about a chain.
func (s *scan) outdate(chain Chain) {
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.outdated[chain] = true
	}
}

func (s *scan) isOutdated(chain Chain) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outdated[chain] || s.outdated[Chain{Table: chain.Table}]
}

// Findings is what Watch knows.
type Findings struct {
	// Drift is what was found since the last call. Apply repairs it.
	Drift []Drift
	// An edit that only a full comparison can find is Possible once anyone has written
	// since the last, and Likely if a table has become smaller.
	Possible, Likely bool
	// Comparing says that a requested comparison has not ended.
	Comparing bool
	// ReadCost is the CPU time that it last took to read all tables.
	ReadCost time.Duration
}

// Watch looks for changes that other programs made to the Writer's chains and
// jumps. It takes no lock, and costs one system call or a few while nothing happens.
// What it must read it reads on another goroutine, for as long as ctx lasts, and a
// later call has the findings. An error is repeated until a read works.
//
// Called once a second, it finds a flushed table or a lost jump within three
// seconds. Any other edit takes a full comparison: see RequestCompare.
func (w *Writer) Watch(ctx context.Context) (Findings, error) {
	var err error
	state := &w.watch
	w.finishScan()
	if state.scan == nil && len(w.unread) == 0 { // Else the next Apply reads.
		err = w.startScan(ctx)
	}
	found := Findings{Drift: w.takeDrift(), Comparing: state.requested || state.scan != nil && state.scan.full}
	found.Possible, found.Likely = w.driver.doubt(w)
	for _, read := range state.lastRead {
		found.ReadCost += read.cost
	}
	return found, cmp.Or(err, state.err)
}

// RequestCompare has Watch begin a full comparison. Chains that are written
// meanwhile are not compared.
func (w *Writer) RequestCompare() { w.watch.requested = true }

// Compared receives when Watch has read a table, so that a loop can call it again
// for the findings without waiting for its next tick.
func (w *Writer) Compared() <-chan struct{} { return w.watch.compared }

func (w *Writer) takeDrift() []Drift {
	found := w.watch.found
	w.watch.found = nil
	slices.SortStableFunc(found, func(a, b Drift) int { return compareChains(a.Chain, b.Chain) })
	return found
}

func (w *Writer) startScan(ctx context.Context) error {
	checks, err := w.driver.dueChecks(w)
	full := err == nil && w.watch.requested && !w.Dirty()
	if full {
		checks, w.watch.requested = nil, false
		for _, table := range w.tables {
			checks = append(checks, check{table: table})
		}
	}
	for _, c := range checks {
		if err == nil && c.expected == nil {
			err = w.driver.beforeRead(c.table)
		}
	}
	if err != nil || len(checks) == 0 {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &scan{
		checks: checks, full: full, cancel: cancel, done: make(chan struct{}),
		tables: map[string]snapshot{}, outdated: map[Chain]bool{},
	}
	w.watch.scan = s
	go func() {
		w.runScan(ctx, s)
		if s.err == nil && len(s.tables) > 0 {
			wakeup.Send(w.watch.compared)
		}
	}()
	return nil
}

func (w *Writer) runScan(ctx context.Context, s *scan) {
	defer close(s.done)
	defer s.cancel()
	for i := range s.checks {
		s.err = w.runCheck(ctx, s, &s.checks[i])
		if s.err != nil {
			return
		}
	}
}

func (w *Writer) runCheck(ctx context.Context, s *scan, c *check) error {
	if _, read := s.tables[c.table]; read {
		return nil
	}
	if c.expected != nil {
		if differs, err := w.differs(ctx, s, c); err != nil || !differs {
			return err
		}
	}
	whole, err := w.readOwned(ctx, c.table)
	if err == nil {
		s.tables[c.table] = whole
	}
	return err
}

// differs reads the chains and jumps of a limited check.
func (w *Writer) differs(ctx context.Context, s *scan, c *check) (bool, error) {
	names, jumps := slices.Collect(maps.Keys(c.expected)), slices.Collect(maps.Keys(c.expectedJumps))
	found, err := w.driver.readChains(ctx, c.table, slices.Concat(names, sharedChains(jumps)), false)
	if err != nil {
		return false, err
	}
	present, err := w.kernel.findJumps(ctx, jumps, found)
	return slices.ContainsFunc(names, func(name string) bool {
		saved, exists := found.chains[name]
		have := c.expected[name]
		return !slices.Equal(have.rules, opaqueRules) && (!exists || !have.matches(saved)) &&
			!s.isOutdated(Chain{c.table, name})
	}) || slices.ContainsFunc(jumps, func(j Jump) bool {
		return present[j] != c.expectedJumps[j] && !s.isOutdated(j.From)
	}), err
}

// finishScan adopts what the scan has read, if it has ended.
func (w *Writer) finishScan() {
	state, s := &w.watch, w.watch.scan
	if s == nil {
		return
	}
	select {
	case <-s.done:
	default:
		return
	}
	for table, whole := range s.tables {
		if !s.outdated[Chain{Table: table}] {
			w.adoptTable(table, whole, s.outdated)
		}
	}
	// After an error, what prompted the scan is still open.
	state.requested = state.requested || s.err != nil
	state.scan, state.err = nil, s.err
}

// stopScan ends a scan in progress, and drops its results.
func (w *Writer) stopScan() {
	if s := w.watch.scan; s != nil {
		s.cancel()
		<-s.done
		w.watch.scan = nil
	}
}
