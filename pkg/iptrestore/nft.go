package iptrestore

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

const (
	// nftChunkChains bounds the chains that one restore names, since its time
	// grows with their square. nftChunkSize bounds its memory.
	nftChunkChains = 250
	nftChunkSize   = 10000
)

// nftDriver reads and writes in chunks of chains, and takes no lock. It asks
// nf_tables itself what iptables-nft cannot answer cheaply, or at all once a
// native nft rule is in the table.
type nftDriver struct {
	*Kernel
	checkedGeneration uint32 // at the last check of the jumps and top-level chains
	// readGeneration has, by table, the generation at which it was last read whole.
	readGeneration map[string]uint32
}

func newNFT(k *Kernel) driver { return &nftDriver{Kernel: k, readGeneration: map[string]uint32{}} }

// read avoids iptables-save, which holds the whole table in memory, starts over
// whenever anyone commits, and prints nothing at all if one rule is native.
func (d *nftDriver) read(ctx context.Context, table string, keep func(string) bool, counters bool) (snapshot, error) {
	names, err := d.chainNames(ctx, table)
	if err != nil {
		return snapshot{}, err
	}
	s, err := d.readChains(ctx, table, filter(names, keep), counters)
	return s.withNames(names), err
}

func (d *nftDriver) readChains(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	return d.list(ctx, table, slices.Collect(slices.Chunk(names, nftChunkChains)), counters)
}

func (d *nftDriver) lockOptions(*command) {}

func (d *nftDriver) beforeRead(table string) (err error) {
	d.readGeneration[table], err = d.generation()
	return err
}

// doubt cannot tell another program's commit from the Writer's own.
func (d *nftDriver) doubt(w *Writer) (possible, likely bool) {
	outdated := func(table string) bool { return d.readGeneration[table] != d.checkedGeneration }
	return slices.ContainsFunc(w.tables, outdated), false
}

func (d *nftDriver) begin(context.Context, *session, time.Duration) error { return nil }

func (d *nftDriver) end(*session) {}

func (d *nftDriver) fit(steps []step, maxSize int) int {
	size := 0
	for n, st := range steps {
		size += st.size()
		// One commit to a restore, so that a refused one has changed nothing.
		if size > maxSize || n == nftChunkChains || !st.commitsWith(steps[0]) {
			return n
		}
	}
	return len(steps)
}

func (d *nftDriver) collect(ctx context.Context, s *session) error {
	g := &s.garbage
	// A commit of its own: older kernels count a jump that is removed in the same one.
	if err := s.run(ctx, stepsFor(replace, g.filled, nil, nftChunkChains)); err != nil || len(g.filled) > 0 {
		return err
	}
	return s.dropByTable(ctx, nil, stepsFor(remove, g.all, g.pinned, nftChunkChains))
}

// dueChecks looks at the jumps and the top-level chains after anyone's commit.
func (d *nftDriver) dueChecks(w *Writer) (checks []check, err error) {
	generation, err := d.generation()
	if err != nil || generation == d.checkedGeneration {
		return nil, err
	}
	d.checkedGeneration = generation
	for _, table := range w.tables {
		c := check{table: table, expected: map[string]confirmed{}, expectedJumps: map[Jump]bool{}}
		for _, name := range w.config.Owned[table] { // No chain has the name of a prefix.
			if have, exists := w.have[Chain{table, name}]; exists {
				c.expected[name] = have
			}
		}
		for _, j := range w.jumpsIn(table) {
			c.expectedJumps[j] = !w.missing[j]
		}
		checks = append(checks, c)
	}
	return checks, nil
}

// generation returns a number that changes with every commit by anyone.
func (d *nftDriver) generation() (uint32, error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	return conn.Generation()
}

func (d *nftDriver) chainNames(_ context.Context, table string) (names []string, err error) {
	chains, err := nfnetlink.Execute(nfnetlink.TableOf(d.family, table).Request(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP))
	if err != nil {
		return nil, fmt.Errorf("ask nf_tables: %w", err)
	}
	for _, chain := range chains {
		if chain.Name(unix.NFTA_CHAIN_TABLE) == table { // Kernels before 6.4 ignore the filter.
			names = append(names, chain.Name(unix.NFTA_CHAIN_NAME))
		}
	}
	return names, nil
}

func (d *nftDriver) findJump(_ context.Context, j Jump) (found bool, err error) {
	rules, err := nfnetlink.TableOf(d.family, j.From.Table).Rules(j.From.Name)
	if err != nil {
		return false, fmt.Errorf("ask nf_tables: %w", err)
	}
	for _, rule := range rules {
		for _, e := range rule.All() {
			verdict := e.Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT)
			found = found ||
				e.Name(unix.NFTA_EXPR_NAME) == "immediate" && verdict.Name(unix.NFTA_VERDICT_CHAIN) == j.target().Name
		}
	}
	return found, nil
}
