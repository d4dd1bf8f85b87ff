package iptrestore

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// Chains returns the names of a table's chains, or none if there is no table.
func (k *Kernel) Chains(ctx context.Context, table string) ([]string, error) {
	if k.backend == NFT {
		return k.nftChains(table)
	}
	s, err := k.read(ctx, table, func(string) bool { return false }, false)
	return slices.Sorted(maps.Keys(s.chains)), err
}

// Rules returns the rules of those of the chains that exist and can be read.
func (k *Kernel) Rules(ctx context.Context, table string, chains ...string) (map[string][]string, error) {
	s, err := k.readNamed(ctx, table, chains, false)
	return s.chains, err
}

// Counters is Rules with each rule's counters.
func (k *Kernel) Counters(ctx context.Context, table string, chains ...string) (map[string][]CountedRule, error) {
	s, err := k.readNamed(ctx, table, chains, true)
	counted := make(map[string][]CountedRule, len(s.chains))
	for name, rules := range s.chains {
		counted[name] = make([]CountedRule, len(rules))
		for i, rule := range rules {
			counted[name][i] = parseCounted(rule)
		}
	}
	return counted, err
}

// snapshot is what a read found in one table.
type snapshot struct {
	chains map[string][]string
	// opaque chains could not be printed. They hold a native nft rule or an
	// extension that this iptables lacks, or they do not exist.
	opaque map[string]bool
	cpu    time.Duration
}

// read returns every chain of a table, with the rules of those that keep picks.
//
// On nft it avoids iptables-save, which holds the whole table in memory, starts
// over whenever anyone commits, and prints nothing at all if one rule is native.
func (k *Kernel) read(ctx context.Context, table string, keep func(string) bool, counters bool) (snapshot, error) {
	if k.backend == NFT {
		names, err := k.nftChains(table)
		if err != nil {
			return snapshot{}, err
		}
		return k.listKept(ctx, table, names, keep, counters)
	}
	if exists, err := k.legacyTableExists(table); !exists {
		return snapshot{}, err
	}
	l := newListing(keep)
	c := command{path: k.save, args: []string{"-t", table}, stdout: l, timeout: readTimeout}
	if counters {
		c.args = append(c.args, "--counters")
	}
	out, err := c.run(ctx)
	if incompatible(err) { // It stopped at a rule that it cannot print, but had named every chain.
		return k.listKept(ctx, table, slices.Sorted(maps.Keys(l.result())), keep, counters)
	}
	return snapshot{chains: l.result(), cpu: out.cpu}, err
}

// listKept is read for a table whose chains are known.
func (k *Kernel) listKept(ctx context.Context, table string, names []string, keep func(string) bool, counters bool) (snapshot, error) {
	s, err := k.list(ctx, table, slices.DeleteFunc(slices.Clone(names), func(n string) bool { return !keep(n) }), counters)
	for _, name := range names {
		if _, listed := s.chains[name]; !listed {
			s.chains[name] = nil
		}
	}
	return s, err
}

// hasJump looks in s, and asks the kernel if the jump's chain is opaque there.
func (k *Kernel) hasJump(ctx context.Context, j Jump, s snapshot) (bool, error) {
	switch {
	case !s.opaque[j.From.Name]:
		return slices.ContainsFunc(s.chains[j.From.Name], func(rule string) bool { return sameJump(rule, j.Rule) }), nil
	case k.backend == NFT:
		targets, err := k.nftJumpTargets(j.From)
		return slices.Contains(targets, j.target().Name), err
	}
	input := fmt.Appendf(nil, "*%s\n-C %s %s\nCOMMIT\n", j.From.Table, j.From.Name, j.Rule)
	_, err := k.runRestore(ctx, command{stdin: input, timeout: readTimeout})
	if CauseOf(err) == CauseRejected {
		return false, nil
	}
	return err == nil, err
}

func (k *Kernel) readNamed(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	for _, name := range append([]string{table}, names...) {
		if !chainName.MatchString(name) {
			return snapshot{}, fmt.Errorf("%q is not the name of a table or a chain", name)
		}
	}
	if k.backend == NFT {
		return k.list(ctx, table, slices.Compact(slices.Sorted(slices.Values(names))), counters)
	}
	named := func(name string) bool { return slices.Contains(names, name) }
	s, err := k.read(ctx, table, named, counters)
	maps.DeleteFunc(s.chains, func(name string, _ []string) bool { return !named(name) })
	return s, err
}

// list prints chains with "-S" lines in restores, which commit nothing.
func (k *Kernel) list(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	s := snapshot{chains: make(map[string][]string, len(names)), opaque: map[string]bool{}}
	var mu sync.Mutex
	var listBatch func(batch []string) error
	listBatch = func(batch []string) error {
		l := newListing(func(string) bool { return true })
		out, err := k.runRestore(ctx, command{stdin: listInput(table, batch, counters), stdout: l, timeout: readTimeout})
		mu.Lock()
		s.cpu += out.cpu
		switch {
		case err == nil:
			maps.Copy(s.chains, l.result())
		case incompatible(err) && len(batch) == 1:
			s.opaque[batch[0]], err = true, nil
		}
		mu.Unlock()
		if !incompatible(err) {
			return err
		}
		if err := listBatch(batch[:len(batch)/2]); err != nil {
			return err
		}
		return listBatch(batch[len(batch)/2:])
	}
	var group errgroup.Group
	group.SetLimit(nftParallelism)
	for _, batch := range k.batches(names) {
		group.Go(func() error { return listBatch(batch) })
	}
	err := group.Wait()
	return s, err
}

// batches groups chains for list. On legacy each restore reads the whole table, so
// only the built-in chains go apart, being the likely ones to be opaque.
func (k *Kernel) batches(names []string) [][]string {
	if k.backend == NFT {
		return slices.Collect(slices.Chunk(names, nftChunkChains))
	}
	others := without(names, []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"})
	return slices.DeleteFunc([][]string{without(names, others), others}, func(batch []string) bool { return len(batch) == 0 })
}

func listInput(table string, names []string, counters bool) []byte {
	var b bytes.Buffer
	b.WriteString("*" + table + "\n")
	for _, name := range names {
		b.WriteString("-S " + name)
		if counters {
			b.WriteString(" -v")
		}
		b.WriteByte('\n')
	}
	b.WriteString("COMMIT\n")
	return b.Bytes()
}
