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
	"github.com/sluice/sluice/internal/wakeup"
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
	mirror       *mirror
	session      session
	surveyReader *kernel.Reader
	ready        chan struct{}

	foreign uint32 // the session's ForeignCommits at the last check
	// wanted says that another program has committed since the last comparison began.
	wanted bool
	// A comparison begins with a survey. Then it has suspects to read, and findings.
	survey       *survey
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
			if err := m.compareChain(name, found); err != nil {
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
	if err := m.compareListing(&found); err != nil {
		return err
	}
	d.report(found)
	m.distrust()
	d.wanted = false
	d.abandon()
	return nil
}

// comparing reports whether a comparison is under way.
func (d *drift) comparing() bool { return d.survey != nil || len(d.chains)+len(d.sets) > 0 }

// abandon ends the comparison that is under way, if any.
func (d *drift) abandon() {
	if d.survey != nil {
		d.survey.stop()
	}
	d.survey, d.chains, d.sets = nil, nil, nil
}

// compareNext carries a comparison on for about that long, or begins one. It returns
// the CPU time that it took. ready receives when there is more to do.
func (d *drift) compareNext(limit time.Duration) (cost time.Duration, err error) {
	if !d.comparing() {
		d.wanted, d.found, d.survey = false, newChanges(), startSurvey(d.mirror, d.surveyReader, d.ready)
		return 0, nil
	}
	if d.survey != nil {
		if !d.survey.isDone() {
			return 0, nil
		}
		cost = d.survey.cost
	}
	cost += cputime.Of(func() { err = d.compareSuspects(time.Now().Add(limit)) })
	if err != nil {
		d.wanted = true
		d.abandon()
	}
	if d.comparing() {
		wakeup.Send(d.ready)
	} else if d.found.any() {
		d.report(d.found)
	}
	return cost, err
}

// compareSuspects reads again what the survey has found to differ.
func (d *drift) compareSuspects(until time.Time) (err error) {
	m := d.mirror
	if s := d.survey; s != nil {
		s.renewSamples(m)
		d.chains, d.sets = slices.Collect(maps.Keys(s.contents.chains)), slices.Collect(maps.Keys(s.contents.sets))
		d.survey, err = nil, s.err
		if err == nil && s.listing.any() {
			err = m.compareListing(&d.found)
		}
	}
	for err == nil && d.comparing() && time.Now().Before(until) {
		if len(d.chains) > 0 {
			err, d.chains = m.compareChain(d.chains[0], d.found), d.chains[1:]
		} else {
			err, d.sets = m.compareSet(d.sets[0], d.found), d.sets[1:]
		}
	}
	return err
}

// compareListing finds the chains and sets that have come, and the sets that have
// gone. A list of chains can miss some beside a neighbour, so compareChain asks for each.
func (m *mirror) compareListing(found *changes) error {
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

func (m *mirror) compareChain(name string, found changes) error {
	known, ok := m.chains[name]
	if !ok || known.digest == unread { // It waits to be collected, or has been.
		return nil
	}
	chain, exists, err := m.reader.Chain(name)
	if err != nil {
		return err
	}
	digest, err := m.reader.Digest(name)
	if err == nil && (!exists || chain.Hook != known.Hook || chain.Drops || digest != known.digest) {
		found.chains[name] = true
	}
	return err
}

func (m *mirror) compareSet(name string, found changes) error {
	// A set that the kernel is resizing reads with some elements twice, or not at all.
	const attempts = 3
	known, ok := m.sets[name]
	// Packets fill the affinity maps, and anyone may make clients pick again.
	if set := m.layout.Set(name); !ok || set == nil || set.Role == layout.Affinity {
		return nil
	}
	for range attempts {
		var read mirroredSet
		if err := m.reader.Elements(name, func(e kernel.Entry) { read.add(e.Element) }); err != nil {
			return err
		}
		if read.setDigest == known.setDigest {
			m.sets[name] = read // It has a sample, which the other may have lost.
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
