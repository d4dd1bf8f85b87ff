package iptrestore

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// Reading is spaced by multiples of its cost, which sets its share of a core.
const (
	compareSpacing   = 200 // the full comparison that nothing prompts: 0.5%
	requestedSpacing = 50  // one that RequestCompare prompts: 2%
	minRequestedGap  = time.Second
)

// watchState is what a Writer remembers between looks at the kernel.
type watchState struct {
	found    []Drift
	edited   map[Chain]uint64     // digests of chains found edited; see learnSpellings
	lastRead map[string]tableRead // by table

	requested     bool      // a full comparison is wanted
	nextRequested time.Time // and may start then
	scan          *scan     // the one in progress
	err           error     // of the last scan
	compared      chan struct{}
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
	// done, if not nil, is later told the cost of that limited look.
	done func(cost time.Duration)
	cost time.Duration
}

// scan is a run of checks, perhaps on a goroutine of its own. That uses nothing
// of the Writer but its kernel and its config.
type scan struct {
	checks []check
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

// Watch looks for changes that other programs made to the Writer's chains and
// jumps, and returns those found since its last call; Apply then repairs them.
// It takes no lock, and costs one system call or a few while nothing happens.
//
// Called once a second, it finds a flushed table or a lost jump within three
// seconds. It finds any other edit by the next full comparison, which takes
// ComparePeriod, or 200 times its own CPU time if that is longer.
//
// With Config.Background it only starts to read, for as long as ctx lasts, and a
// later call returns the findings. An error is then repeated until a read works.
func (w *Writer) Watch(ctx context.Context) ([]Drift, error) {
	var err error
	w.finishScan()
	if w.watch.scan == nil && len(w.unread) == 0 { // Else the next Apply reads, at the pace of its backoff.
		err = w.startScan(ctx)
	}
	if err == nil {
		err = w.watch.err
	}
	return w.takeDrift(), err
}

// RequestCompare asks Watch for a full comparison, for when there is reason to
// think that rules are missing. However often it is called, such comparisons
// start at least a second apart, and take at most 2% of a core.
func (w *Writer) RequestCompare() { w.watch.requested = true }

// Compared receives when a comparison in the background has ended, so that a
// loop can call Watch for the findings without waiting for its next tick.
func (w *Writer) Compared() <-chan struct{} { return w.watch.compared }

// Compare is Watch with a full comparison now, for which it waits.
func (w *Writer) Compare(ctx context.Context) ([]Drift, error) {
	for _, table := range w.tables {
		if err := w.readTable(ctx, table); err != nil {
			return w.takeDrift(), err
		}
	}
	return w.takeDrift(), nil
}

func (w *Writer) takeDrift() []Drift {
	found := w.watch.found
	w.watch.found = nil
	slices.SortStableFunc(found, func(a, b Drift) int { return compareChains(a.Chain, b.Chain) })
	return found
}

// dueChecks returns the driver's checks, or else a requested comparison.
func (w *Writer) dueChecks() ([]check, error) {
	state := &w.watch
	if !state.requested || w.Dirty() || time.Now().Before(state.nextRequested) {
		return w.driver.dueChecks(w)
	}
	var checks []check
	var total time.Duration
	start := time.Now()
	state.requested, state.nextRequested = false, start.Add(minRequestedGap)
	for _, table := range w.tables {
		checks = append(checks, check{table: table, done: func(time.Duration) {
			total += state.lastRead[table].cost
			state.nextRequested = later(state.nextRequested, start.Add(requestedSpacing*total))
		}})
	}
	return checks, nil
}

func (w *Writer) startScan(ctx context.Context) error {
	checks, err := w.dueChecks()
	for _, c := range checks {
		if err == nil && c.expected == nil {
			err = w.driver.beforeRead(c.table)
		}
	}
	if err != nil || len(checks) == 0 {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &scan{checks: checks, cancel: cancel, done: make(chan struct{}), tables: map[string]snapshot{}, outdated: map[Chain]bool{}}
	w.watch.scan = s
	if !w.config.Background {
		w.runScan(ctx, s)
		w.finishScan()
		return nil
	}
	go func() {
		if w.runScan(ctx, s); s.err == nil && len(s.tables) > 0 {
			select {
			case w.watch.compared <- struct{}{}:
			default:
			}
		}
	}()
	return nil
}

func (w *Writer) runScan(ctx context.Context, s *scan) {
	defer close(s.done)
	defer s.cancel()
	for i := range s.checks {
		if s.err = w.runCheck(ctx, s, &s.checks[i]); s.err != nil {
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
	if c.cost = found.cpu; err != nil {
		return false, err
	}
	present, err := w.kernel.findJumps(ctx, jumps, found)
	return slices.ContainsFunc(names, func(name string) bool {
		saved, exists := found.chains[name]
		have := c.expected[name]
		return !slices.Equal(have.rules, opaqueRules) && (!exists || !have.matches(saved)) && !s.isOutdated(Chain{c.table, name})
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
	before := len(state.found)
	for table, whole := range s.tables {
		if !s.outdated[Chain{Table: table}] {
			w.adoptTable(table, whole, s.outdated)
		}
	}
	for _, c := range s.checks {
		if c.done != nil {
			c.done(c.cost)
		}
	}
	// Drift answers a request. After an error, what prompted the scan is still open.
	state.requested = state.requested && len(state.found) == before || s.err != nil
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
