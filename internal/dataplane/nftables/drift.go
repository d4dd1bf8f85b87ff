package nftables

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/dataplane"
	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
	"github.com/sluice/sluice/internal/host/cputime"
)

// kubeProxysChain is one that kube-proxy always has, and this plane never.
const kubeProxysChain = "firewall-check"

// drift finds other programs' changes to the table. It compares the kernel with
// the mirror and never with a plan, so writes may come between any two calls.
// What differs it marks as stale in the mirror, for the next write to repair. It
// has no pace of its own.
//
// It does not listen to nftables events: any listener makes the kernel build a
// message for each element of every program's commits, which can take gigabytes.
// The ruleset's generation tells only that some table has changed.
type drift struct {
	mirror  *mirror
	session session

	foreign uint32 // the session's ForeignCommits at the last check
	// wanted says that another program has committed since the last comparison began.
	wanted bool
	// What the comparison under way has yet to read, and has found.
	chains, sets []string
	found        changes
	// findings is for the plane to hand on.
	findings []string
}

// look asks whether another program has committed, and if so looks for a flush.
func (d *drift) look() error {
	if d.mirror.relist { // A write is about to read the table.
		return nil
	}
	foreign, err := d.session.ForeignCommits()
	if err != nil || foreign == d.foreign {
		return err
	}
	d.wanted = true
	if err := d.lookForFlush(); err != nil {
		return err
	}
	d.foreign = foreign
	return nil
}

// readAtStart is the mirror's refresh until the first commit, which must not rest
// on a reading that another program may have outdated.
func (d *drift) readAtStart() error {
	foreign, err := d.session.ForeignCommits()
	if err != nil {
		return err
	}
	if foreign != d.foreign {
		d.foreign = foreign
		d.mirror.distrust()
	}
	return d.mirror.refresh()
}

// lookForFlush reads what all packets pass: the table, its few fixed chains, and
// one element of each top-level set. If those differ, nothing else is trusted.
func (d *drift) lookForFlush() error {
	m, found := d.mirror, newChanges()
	for name, chain := range m.chains {
		if chain.Hook != (ruleset.Hook{}) || !strings.Contains(name, "/") {
			if err := d.compareChain(name, found); err != nil {
				return err
			}
		}
	}
	for name, set := range m.sets {
		if set.sample != "" && m.layout.Set(name).Role != layout.Data {
			has, err := m.reader.Has(name, set.sample)
			if err != nil {
				return err
			}
			if !has {
				found.sets[name] = true
			}
		}
	}
	if _, active, err := m.reader.State(); err != nil || active == m.active && !found.any() {
		return err
	}
	if err := d.compareListing(&found); err != nil {
		return err
	}
	d.report(found)
	m.distrust()
	d.wanted, d.chains, d.sets = false, nil, nil
	return nil
}

// comparing reports whether a comparison is under way.
func (d *drift) comparing() bool { return len(d.chains)+len(d.sets) > 0 }

// compareNext compares a slice of the table, for about that long, and begins a
// comparison if none is under way. It returns the CPU time that it took.
func (d *drift) compareNext(limit time.Duration) (cost time.Duration, err error) {
	start := time.Now()
	cost = cputime.Of(func() {
		if !d.comparing() {
			d.wanted, d.found = false, newChanges()
			d.chains, d.sets = slices.Collect(maps.Keys(d.mirror.chains)), slices.Collect(maps.Keys(d.mirror.sets))
			err = d.compareListing(&d.found)
		}
		for err == nil && d.comparing() && time.Since(start) < limit {
			if len(d.chains) > 0 {
				err, d.chains = d.compareChain(d.chains[0], d.found), d.chains[1:]
			} else {
				err, d.sets = d.compareSet(d.sets[0], d.found), d.sets[1:]
			}
		}
	})
	if err != nil {
		d.wanted, d.chains, d.sets = true, nil, nil
	}
	if !d.comparing() && d.found.any() {
		d.report(d.found)
	}
	return cost, err
}

// compareListing finds the chains and sets that have come, and the sets that have
// gone. A list of chains can miss some beside a neighbour, so compareChain asks for each.
func (d *drift) compareListing(found *changes) error {
	m := d.mirror
	listing, err := m.reader.List()
	if err != nil {
		return err
	}
	found.table, found.deleted = !listing.Active, !listing.Exists
	for name := range listing.Chains {
		if _, known := m.chains[name]; !known {
			found.chains[name] = true
		}
	}
	for name, shape := range listing.Sets {
		if _, known := m.sets[name]; !known || m.isMisshapen(name, shape) {
			found.sets[name] = true
		}
	}
	for name := range m.sets {
		if _, listed := listing.Sets[name]; !listed {
			found.sets[name] = true
		}
	}
	return nil
}

func (d *drift) compareChain(name string, found changes) error {
	known, ok := d.mirror.chains[name]
	if !ok || known.digest == unread { // It waits to be collected, or has been.
		return nil
	}
	chain, exists, err := d.mirror.reader.Chain(name)
	if err != nil {
		return err
	}
	digest, err := d.mirror.reader.Digest(name)
	if err == nil && (!exists || chain.Hook != known.Hook || chain.Drops || digest != known.digest) {
		found.chains[name] = true
	}
	return err
}

func (d *drift) compareSet(name string, found changes) error {
	// A set that the kernel is resizing reads with some elements twice, or not at all.
	const attempts = 3
	known, ok := d.mirror.sets[name]
	// Packets fill the affinity maps, and anyone may make clients pick again.
	if set := d.mirror.layout.Set(name); !ok || set == nil || set.Role == layout.Affinity {
		return nil
	}
	for range attempts {
		var read mirroredSet
		if err := d.mirror.reader.Elements(name, func(e kernel.Entry) { read.add(e.Element) }); err != nil {
			return err
		}
		if read.setDigest == known.setDigest {
			d.mirror.sets[name] = read // It has a sample, which the other may have lost.
			return nil
		}
	}
	found.sets[name] = true
	return nil
}

func (d *drift) report(found changes) {
	d.findings = append(d.findings, found.String())
	if _, known := d.mirror.chains[kubeProxysChain]; found.chains[kubeProxysChain] && !known {
		d.findings = append(d.findings, dataplane.RewrittenByKubeProxy)
	}
	d.mirror.markStale(found.chains, found.sets)
}

// changes is what another program has done to the table.
type changes struct {
	table, deleted bool // the table itself
	chains, sets   map[string]bool
}

func newChanges() changes { return changes{chains: map[string]bool{}, sets: map[string]bool{}} }

func (c changes) any() bool { return c.table || len(c.chains)+len(c.sets) > 0 }

func (c changes) String() string {
	const table = "the nftables table " + layout.Table
	if c.deleted {
		return table + " was deleted"
	}
	var objects []string
	for kind, names := range map[string]map[string]bool{"chain": c.chains, "set": c.sets} {
		if sorted := slices.Sorted(maps.Keys(names)); len(sorted) == 1 {
			objects = append(objects, fmt.Sprintf("the %s %q", kind, sorted[0]))
		} else if len(sorted) > 1 {
			objects = append(objects, fmt.Sprint(len(sorted), " ", kind, "s"))
		}
	}
	slices.Sort(objects)
	if len(objects) == 0 {
		return table + " was changed"
	}
	return table + " was changed in " + strings.Join(objects, " and ")
}
