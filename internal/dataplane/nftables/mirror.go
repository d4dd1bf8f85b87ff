package nftables

import (
	"maps"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/dataplane/nftables/kernel"
	"github.com/sluice/sluice/internal/dataplane/nftables/layout"
	"github.com/sluice/sluice/internal/dataplane/nftables/ruleset"
)

// mirror is what a plane knows of the kernel's table. It keeps no elements for
// long: outside the sets in contents, they are those of the plan last written.
type mirror struct {
	layout *layout.Layout
	reader *kernel.Reader

	active bool // the table exists, and is not dormant
	// misshapen says that one of our sets has another definition, which only a new table mends.
	misshapen bool
	chains    map[string]mirroredChain
	sets      map[string]int // with their numbers of elements

	// What must be read before the next write.
	relist                 bool
	staleChains, staleSets map[string]bool
	auditChains, auditSets []string // and what should be soon

	// What has been read, or found missing, since the last write.
	contents  map[*layout.Set]map[string]string
	reviewing map[string]bool // chains
}

type mirroredChain struct {
	kernel.ListedChain
	digest ruleset.Digest
}

// unread is the digest of a chain whose rules are not known. No rules have it.
var unread = ruleset.Digest{Rules: -1}

func newMirror(l *layout.Layout, reader *kernel.Reader) *mirror {
	m := &mirror{layout: l, reader: reader, chains: map[string]mirroredChain{}, sets: map[string]int{}, relist: true}
	m.staleChains, m.staleSets = map[string]bool{}, map[string]bool{}
	m.settled()
	return m
}

// settled follows a write that has dealt with all that was read.
func (m *mirror) settled() {
	m.contents, m.reviewing = map[*layout.Set]map[string]string{}, map[string]bool{}
}

// note takes in other programs' changes.
func (m *mirror) note(events kernel.Events) {
	m.relist = m.relist || events.Any()
	maps.Copy(m.staleChains, events.Chains)
	maps.Copy(m.staleSets, events.Sets)
	if events.Deleted { // It may be back, with any contents.
		for name := range m.chains {
			m.staleChains[name] = true
		}
		for name := range m.sets {
			m.staleSets[name] = true
		}
	}
}

// startAudit has the whole table read again, a little at a time.
func (m *mirror) startAudit() {
	m.relist, m.auditChains, m.auditSets = true, slices.Collect(maps.Keys(m.chains)), slices.Sorted(maps.Keys(m.sets))
}

// startGlance is startAudit for what a flush would not spare.
func (m *mirror) startGlance() {
	m.relist = true
	for name, chain := range m.chains {
		if chain.Hook != (ruleset.Hook{}) {
			m.auditChains = append(m.auditChains, name)
		}
	}
}

func (m *mirror) auditing() bool { return len(m.auditChains)+len(m.auditSets) > 0 }

// audit reads on for about that long.
func (m *mirror) audit(limit time.Duration) (err error) {
	for start := time.Now(); err == nil && m.auditing() && time.Since(start) < limit; {
		if len(m.auditChains) > 0 {
			err, m.auditChains = m.readChain(m.auditChains[0]), m.auditChains[1:]
		} else {
			err, m.auditSets = m.readSet(m.auditSets[0]), m.auditSets[1:]
		}
	}
	return err
}

// refresh reads what is stale.
func (m *mirror) refresh() error {
	if m.relist {
		listing, err := m.reader.List()
		if err != nil {
			return err
		}
		m.active, m.relist = listing.Active, false
		m.listChains(listing.Chains)
		m.listSets(listing.Sets)
	}
	for name := range m.staleChains {
		if err := m.readChain(name); err != nil {
			return err
		}
	}
	for name := range m.staleSets {
		if err := m.readSet(name); err != nil {
			return err
		}
	}
	m.staleChains, m.staleSets = map[string]bool{}, map[string]bool{}
	return nil
}

func (m *mirror) listChains(listed map[string]kernel.ListedChain) {
	gone, come := false, false
	for name := range m.chains {
		if _, ok := listed[name]; !ok {
			delete(m.chains, name)
			m.reviewing[name], gone = true, true
		}
	}
	for name, definition := range listed {
		chain, known := m.chains[name]
		if !known {
			chain.digest, come, m.staleChains[name] = unread, true, true
		}
		if chain.Hook != definition.Hook || definition.Drops {
			m.reviewing[name] = true
		}
		m.chains[name] = mirroredChain{definition, chain.digest}
	}
	if gone && come {
		// A chain may have been renamed. All that led to it then does so under
		// the new name, with no event to say so.
		for name, chain := range m.chains {
			m.chains[name], m.reviewing[name] = mirroredChain{chain.ListedChain, unread}, true
			delete(m.staleChains, name)
		}
		for name := range m.sets {
			if set := m.layout.Set(name); set != nil && set.Verdicts {
				m.staleSets[name] = true
			}
		}
	}
}

func (m *mirror) listSets(listed map[string]kernel.Shape) {
	for name := range m.sets {
		if _, ok := listed[name]; !ok {
			delete(m.sets, name)
			m.staleSets[name] = true
		}
	}
	m.misshapen = false
	for name, shape := range listed {
		if _, known := m.sets[name]; !known {
			m.sets[name], m.staleSets[name] = 0, true
		}
		if set := m.layout.Set(name); set != nil && !shape.Holds(kernel.ShapeOf(&set.Set)) {
			m.misshapen = true
		}
	}
}

func (m *mirror) readChain(name string) (err error) {
	m.reviewing[name] = true
	chain, exists := m.chains[name]
	if !exists {
		return nil
	}
	if chain.digest = unread; layout.MayHave(name) {
		chain.digest, err = m.reader.Digest(name)
	}
	m.chains[name] = chain
	return err
}

func (m *mirror) readSet(name string) error {
	set := m.layout.Set(name)
	if set == nil || m.misshapen {
		return nil
	}
	elements := map[string]string{}
	if _, exists := m.sets[name]; exists && set.Role != layout.Affinity {
		if err := m.reader.Elements(name, func(e kernel.Entry) { elements[e.Key] = e.Value }); err != nil {
			return err
		}
		m.sets[name] = len(elements)
	}
	m.contents[set] = elements
	return nil
}

// size counts the rules and elements.
func (m *mirror) size() (size int) {
	for _, chain := range m.chains {
		size += max(0, chain.digest.Rules)
	}
	for _, elements := range m.sets {
		size += elements
	}
	return size
}
