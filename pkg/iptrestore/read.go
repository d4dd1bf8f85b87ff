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

	"github.com/sluice/sluice/internal/host/nfnetlink"
)

// Chains returns the names of a table's chains, or none if there is no table.
func (k *Kernel) Chains(ctx context.Context, table string) ([]string, error) {
	names, err := k.driver.chainNames(ctx, table)
	if k.backend == NFT && nfnetlink.Absent(err) {
		err = fmt.Errorf("nf_tables is %w: %w", ErrUnsupported, err)
	}
	return names, err
}

// Rules returns the rules of those of the chains that exist and can be read.
func (k *Kernel) Rules(ctx context.Context, table string, chains ...string) (map[string][]string, error) {
	s, err := k.readNamed(ctx, table, chains, false)
	return s.chains, err
}

// Policies returns the policy of each of some built-in chains, such as "DROP", or "" if it cannot be read.
func (k *Kernel) Policies(ctx context.Context, table string, chains ...string) (map[string]string, error) {
	s, err := k.readNamed(ctx, table, chains, false)
	policies := map[string]string{}
	for _, name := range chains {
		policies[name] = parseCounted(s.policies[name]).Rule
	}
	return policies, err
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
	chains   map[string][]string
	policies map[string]string // as in listing
	// opaque chains could not be printed. They hold a native nft rule or an
	// extension that this iptables lacks, or they do not exist.
	opaque map[string]bool
	cpu    time.Duration

	// Only readOwned sets these.
	jumps map[Jump]bool // whether each is present
	at    time.Time
}

// withNames adds the chains whose rules were not listed.
func (s snapshot) withNames(names []string) snapshot {
	for _, name := range names {
		if _, listed := s.chains[name]; !listed {
			s.chains[name] = nil
		}
	}
	return s
}

// findJumps looks in s, and asks the kernel if a jump's chain is opaque there.
func (k *Kernel) findJumps(ctx context.Context, jumps []Jump, s snapshot) (present map[Jump]bool, err error) {
	present = map[Jump]bool{}
	for _, j := range jumps {
		switch {
		case s.opaque[j.From.Name]:
			present[j], err = k.driver.findJump(ctx, j)
			if err != nil {
				return present, err
			}
		case j.Last:
			_, present[j] = placeLast(j, s.chains[j.From.Name])
		default:
			present[j] = slices.ContainsFunc(s.chains[j.From.Name], func(rule string) bool {
				return sameJump(rule, j.Rule)
			})
		}
	}
	return present, nil
}

func (k *Kernel) readNamed(ctx context.Context, table string, names []string, counters bool) (snapshot, error) {
	for _, name := range append([]string{table}, names...) {
		if !chainName.MatchString(name) {
			return snapshot{}, fmt.Errorf("%q is not the name of a table or a chain", name)
		}
	}
	return k.driver.readChains(ctx, table, names, counters)
}

// list prints batches of chains with "-S" lines in restores, which commit nothing.
func (k *Kernel) list(ctx context.Context, table string, batches [][]string, counters bool) (snapshot, error) {
	const parallelism = 2
	s := snapshot{chains: map[string][]string{}, policies: map[string]string{}, opaque: map[string]bool{}}
	var mu sync.Mutex
	var listBatch func(batch []string) error
	listBatch = func(batch []string) error {
		l := newListing(func(string) bool { return true })
		out, err := k.runRestore(ctx,
			command{stdin: listInput(table, batch, counters), stdout: l, timeout: readTimeout})
		mu.Lock()
		s.cpu += out.cpu
		switch {
		case err == nil:
			maps.Copy(s.chains, l.result())
			maps.Copy(s.policies, l.policies)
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
	group.SetLimit(parallelism)
	for _, batch := range batches {
		if len(batch) > 0 {
			group.Go(func() error { return listBatch(batch) })
		}
	}
	err := group.Wait()
	return s, err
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
