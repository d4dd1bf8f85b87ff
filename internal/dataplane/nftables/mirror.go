package nftables

import (
	"hash/maphash"
	"maps"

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
	sets      map[string]mirroredSet

	// What must be read before the next write.
	relist                 bool
	staleChains, staleSets map[string]bool

	// What has been read, or found missing, since the last write.
	contents  map[*layout.Set]map[string]string
	reviewing map[string]bool // chains
}

type mirroredChain struct {
	kernel.ListedChain
	digest ruleset.Digest
}

type mirroredSet struct {
	setDigest
	// sample is the key of one element, by which to notice a flush. It may be empty.
	sample string
}

// setDigest sums up a set's elements, in whatever order they have come and gone.
type setDigest struct {
	elements int
	sum      uint64
}

var elementSeed = maphash.MakeSeed()

func (s *mirroredSet) add(e ruleset.Element) {
	s.elements, s.sum = s.elements+1, s.sum+maphash.Comparable(elementSeed, e)
	if s.sample == "" {
		s.sample = e.Key
	}
}

func (s *mirroredSet) remove(e ruleset.Element) {
	s.elements, s.sum = s.elements-1, s.sum-maphash.Comparable(elementSeed, e)
	if s.sample == e.Key {
		s.sample = ""
	}
}

// unread is the digest of a chain whose rules are not known. No rules have it.
var unread = ruleset.Digest{Rules: -1}

func newMirror(l *layout.Layout, reader *kernel.Reader) *mirror {
	m := &mirror{
		layout: l, reader: reader, chains: map[string]mirroredChain{}, sets: map[string]mirroredSet{}, relist: true,
	}
	m.staleChains, m.staleSets = map[string]bool{}, map[string]bool{}
	m.forgetReads()
	return m
}

// forgetReads follows a write that has dealt with all that was read.
func (m *mirror) forgetReads() {
	m.contents, m.reviewing = map[*layout.Set]map[string]string{}, map[string]bool{}
}

// markStale has the list of chains and sets read again before the next write, and these of them.
func (m *mirror) markStale(chains, sets map[string]bool) {
	m.relist = true
	maps.Copy(m.staleChains, chains)
	maps.Copy(m.staleSets, sets)
}

// distrust has the whole table read again before the next write.
func (m *mirror) distrust() {
	m.relist = true
	for name := range m.chains {
		m.staleChains[name] = true
	}
	for name := range m.sets {
		m.staleSets[name] = true
	}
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
		// the new name, though its rules have the same tags.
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
			m.sets[name], m.staleSets[name] = mirroredSet{}, true
		}
		m.misshapen = m.misshapen || m.isMisshapen(name, shape)
	}
}

func (m *mirror) isMisshapen(name string, shape kernel.Shape) bool {
	set := m.layout.Set(name)
	return set != nil && !shape.Holds(kernel.ShapeOf(&set.Set))
}

func (m *mirror) readChain(name string) (err error) {
	m.reviewing[name] = true
	chain, exists := m.chains[name]
	if !exists {
		return nil
	}
	chain.digest = unread
	if layout.MayHave(name) {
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
		var read mirroredSet
		for key, value := range elements {
			read.add(ruleset.Element{Key: key, Value: value})
		}
		m.sets[name] = read
	}
	m.contents[set] = elements
	return nil
}

// size counts the rules and elements.
func (m *mirror) size() (size int) {
	for _, chain := range m.chains {
		size += max(0, chain.digest.Rules)
	}
	for _, set := range m.sets {
		size += set.elements
	}
	return size
}
