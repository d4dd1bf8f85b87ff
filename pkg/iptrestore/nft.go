package iptrestore

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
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
func (d *nftDriver) doubt(w *Writer) Doubt {
	outdated := func(table string) bool { return d.readGeneration[table] != d.checkedGeneration }
	if slices.ContainsFunc(w.tables, outdated) {
		return Possible
	}
	return NoDoubt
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

// query sends one request, and calls visit with each reply's attributes.
func (d *nftDriver) query(
	operation uint8, flags netlink.HeaderFlags, visit func(*netlink.AttributeDecoder), attrs ...[]byte,
) error {
	request := nfnetlink.Request(unix.NFNL_SUBSYS_NFTABLES, operation, nfnetlink.Protocol(d.family), flags, attrs...)
	if err := nfnetlink.Query(request, visit); err != nil {
		return fmt.Errorf("ask nf_tables: %w", err)
	}
	return nil
}

// generation returns a number that changes with every commit by anyone.
func (d *nftDriver) generation() (generation uint32, err error) {
	err = d.query(unix.NFT_MSG_GETGEN, 0, func(attrs *netlink.AttributeDecoder) {
		each(attrs, func() { generation = attrs.Uint32() }, unix.NFTA_GEN_ID)
	})
	return generation, err
}

func (d *nftDriver) chainNames(_ context.Context, table string) (names []string, err error) {
	err = d.query(unix.NFT_MSG_GETCHAIN, netlink.Dump, func(attrs *netlink.AttributeDecoder) {
		var inTable, name string
		for attrs.Next() {
			switch attrs.Type() {
			case unix.NFTA_CHAIN_TABLE:
				inTable = attrs.String()
			case unix.NFTA_CHAIN_NAME:
				name = attrs.String()
			}
		}
		if inTable == table { // Kernels before 6.4 ignore the filter.
			names = append(names, name)
		}
	}, nfnetlink.String(unix.NFTA_CHAIN_TABLE, table))
	return names, err
}

func (d *nftDriver) findJump(_ context.Context, j Jump) (found bool, err error) {
	err = d.query(unix.NFT_MSG_GETRULE, netlink.Dump, func(rule *netlink.AttributeDecoder) {
		nested(rule, func(expr *netlink.AttributeDecoder) {
			if !expr.Next() || expr.Type() != unix.NFTA_EXPR_NAME || expr.String() != "immediate" {
				return
			}
			nested(expr, func(verdict *netlink.AttributeDecoder) {
				each(verdict, func() { found = found || verdict.String() == j.target().Name }, unix.NFTA_VERDICT_CHAIN)
			}, unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)
		}, unix.NFTA_RULE_EXPRESSIONS, unix.NFTA_LIST_ELEM)
	}, nfnetlink.String(unix.NFTA_RULE_TABLE, j.From.Table), nfnetlink.String(unix.NFTA_RULE_CHAIN, j.From.Name))
	return found, err
}

// each calls visit with d on every attribute of one type.
func each(d *netlink.AttributeDecoder, visit func(), attribute uint16) {
	for d.Next() {
		if d.Type() == attribute {
			visit()
		}
	}
}

// nested calls visit with the contents of each attribute at the end of path.
func nested(d *netlink.AttributeDecoder, visit func(*netlink.AttributeDecoder), path ...uint16) {
	if len(path) == 0 {
		visit(d)
		return
	}
	each(d, func() {
		d.Nested(func(inner *netlink.AttributeDecoder) error {
			nested(inner, visit, path[1:]...)
			return nil
		})
	}, path[0])
}
