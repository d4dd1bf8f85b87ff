package iptrestore

import (
	"context"
	"maps"
	"slices"
	"time"
)

// Reading is spaced by multiples of its cost, which sets its share of a core.
const (
	compareSpacing = 200 // the full comparison, which nothing prompts: 0.5%
	shrunkSpacing  = 50  // a legacy table shrank, as a busy neighbour's often does
	urgentSpacing  = 4   // a legacy table's built-in chains changed
	maxUrgentGap   = 2 * time.Second
)

// alarm is how likely it is that another program has changed our rules.
type alarm uint8

const (
	calm alarm = iota
	shrunk
	urgent
)

// watchState is what a Writer remembers between looks at the kernel.
type watchState struct {
	found     []Drift
	requested bool
	doubted   map[Chain]uint64 // digests of edited chains; see learnSpellings

	readAt map[string]time.Time     // by table, the last whole read
	costs  map[string]time.Duration // and what it cost

	outlines map[string]tableInfo // legacy: by table, as last seen
	alarms   map[string]alarm

	generation      uint32  // nft: at the last check of the front door
	sweep           []Chain // what the comparison in progress has left
	sweepGeneration uint32
	sweepStart      time.Time
	sweepAt         time.Time
}

func newWatchState() watchState {
	return watchState{
		doubted: map[Chain]uint64{}, readAt: map[string]time.Time{}, costs: map[string]time.Duration{},
		outlines: map[string]tableInfo{}, alarms: map[string]alarm{}, sweepStart: time.Now(),
	}
}

func (s *watchState) tableRead(table string, outline tableInfo, cost time.Duration) {
	s.readAt[table], s.costs[table] = time.Now(), max(cost, 1)
	s.outlines[table], s.alarms[table] = outline, calm
}

// Watch looks for changes that other programs made to the Writer's chains and
// jumps, and returns those found since its last call; Apply then repairs them.
// It takes no lock, and costs one system call or a few while nothing happens.
//
// Called once a second, it finds a flushed table or a lost jump within three
// seconds. It finds any other edit by the next full comparison, which takes
// ComparePeriod, or 200 times its own CPU time if that is longer.
func (w *Writer) Watch(ctx context.Context) ([]Drift, error) {
	var err error
	switch {
	case len(w.unread) > 0: // The next Apply reads, at the pace of its backoff.
	case w.watch.requested:
		w.watch.requested = false
		return w.Compare(ctx)
	case w.kernel.backend == NFT:
		err = w.watchNFT(ctx)
	default:
		err = w.watchLegacy(ctx)
	}
	return w.takeDrift(), err
}

// RequestCompare asks for a full comparison soon, for when there is reason to
// think that rules are missing. A later Watch returns what it finds.
func (w *Writer) RequestCompare() { w.watch.requested = true }

// Compare is Watch with a full comparison now, for when there is reason to
// think that rules are missing.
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

func (w *Writer) outline(table string) (tableInfo, error) {
	if w.kernel.backend == NFT {
		return tableInfo{}, nil
	}
	return w.kernel.legacyInfo(table)
}

// raiseAlarm compares a legacy table's outline with the last one seen.
func (w *Writer) raiseAlarm(table string) (alarm, error) {
	now, err := w.outline(table)
	if err != nil {
		return calm, err
	}
	before, level := w.watch.outlines[table], calm
	switch {
	case now.hookEntry != before.hookEntry || now.underflow != before.underflow:
		level = urgent
	case now.entries < before.entries && int(now.entries) < w.rules[table] && len(w.dirty) == 0:
		level = urgent // Too few to be all of ours.
	case now.size < before.size:
		level = shrunk
	}
	w.watch.outlines[table], w.watch.alarms[table] = now, max(w.watch.alarms[table], level)
	return w.watch.alarms[table], nil
}

func (w *Writer) watchLegacy(ctx context.Context) error {
	for _, table := range w.tables {
		level, err := w.raiseAlarm(table)
		if err != nil {
			return err
		}
		cost := w.watch.costs[table]
		gap := [...]time.Duration{
			calm:   max(compareSpacing*cost, w.config.ComparePeriod),
			shrunk: shrunkSpacing * cost,
			urgent: min(urgentSpacing*cost, maxUrgentGap) - cost,
		}[level]
		if time.Since(w.watch.readAt[table]) >= gap {
			if err := w.readTable(ctx, table); err != nil {
				return err
			}
		}
	}
	return nil
}

// recheck runs under the legacy lock, before our write hides what others did.
func (w *Writer) recheck(ctx context.Context) error {
	for _, table := range w.tables {
		level, err := w.raiseAlarm(table)
		// A jump that we take for missing may have been added: look again.
		if err == nil && level == urgent && slices.ContainsFunc(slices.Collect(maps.Keys(w.missing)), func(j Jump) bool { return j.From.Table == table }) {
			err = w.readTable(ctx, table)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// noteOutlines runs under the legacy lock, after our write.
func (w *Writer) noteOutlines() {
	for _, table := range w.tables {
		if outline, err := w.outline(table); err == nil { // Or else Watch takes our write for another's, and looks.
			w.watch.outlines[table] = outline
		}
	}
}

func (w *Writer) watchNFT(ctx context.Context) error {
	generation, err := w.kernel.nftGeneration()
	if err != nil {
		return err
	}
	if generation != w.watch.generation {
		for _, table := range w.tables {
			if _, err := w.verify(ctx, table, w.frontDoor(table), true); err != nil {
				return err
			}
		}
		w.watch.generation = generation
	}
	return w.sweep(ctx, generation)
}

// frontDoor returns the chains of a table that Owned gives by their whole name.
func (w *Writer) frontDoor(table string) []string {
	return slices.DeleteFunc(slices.Clone(w.config.Owned[table]), func(name string) bool {
		_, exists := w.have[Chain{table, name}]
		return !exists
	})
}

// verify reads some nft chains. Damage is rarely to one chain alone, so
// at any difference it reads the whole table.
func (w *Writer) verify(ctx context.Context, table string, names []string, jumps bool) (cost time.Duration, err error) {
	all := names
	if jumps {
		all = slices.Concat(names, w.sharedChains(table))
	}
	s, err := w.kernel.readNamed(ctx, table, all, false)
	if err != nil {
		return s.cpu, err
	}
	differs := slices.ContainsFunc(names, func(name string) bool {
		saved, exists := s.chains[name]
		have, known := w.have[Chain{table, name}]
		return known && !slices.Equal(have.rules, opaqueRules) && (!exists || !have.matches(saved))
	})
	for _, j := range w.config.Jumps {
		if jumps && j.From.Table == table {
			present, err := w.kernel.hasJump(ctx, j, s)
			if err != nil {
				return s.cpu, err
			}
			differs = differs || present == w.missing[j]
		}
	}
	if differs {
		err = w.readTable(ctx, table)
	}
	return s.cpu, err
}

// sweep is the full comparison on nft. It reads one chunk of chains at a time,
// so that it never holds up a write for long.
func (w *Writer) sweep(ctx context.Context, generation uint32) error {
	state := &w.watch
	if len(state.sweep) == 0 {
		// No commit since the last sweep began means no edit.
		if generation == state.sweepGeneration || time.Since(state.sweepStart) < w.config.ComparePeriod {
			return nil
		}
		state.sweep = slices.SortedFunc(maps.Keys(w.have), compareChains)
		state.sweepGeneration, state.sweepStart = generation, time.Now()
	}
	// Small tables are done in one go.
	for budget := nftChunkChains; budget > 0 && len(state.sweep) > 0 && (budget < nftChunkChains || time.Now().After(state.sweepAt)); {
		table := state.sweep[0].Table
		var names []string
		for ; budget > 0 && len(state.sweep) > 0 && state.sweep[0].Table == table; budget-- {
			if _, exists := w.have[state.sweep[0]]; exists {
				names = append(names, state.sweep[0].Name)
			}
			state.sweep = state.sweep[1:]
		}
		cost, err := w.verify(ctx, table, names, false)
		state.sweepAt = later(state.sweepAt, time.Now()).Add(compareSpacing * cost)
		if err != nil {
			state.sweepGeneration = 0 // Those chains are still to be compared.
			return err
		}
	}
	return nil
}
