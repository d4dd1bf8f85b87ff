package model

import (
	"iter"
	"maps"
	"reflect"
	"slices"

	"github.com/sluice/sluice/internal/shrink"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Store is the cluster's current state. It is not safe for concurrent use, but
// what it returns is immutable and may be kept.
type Store struct {
	services  map[Name]*Service
	slices    map[Name]*Slice
	byService map[Name][]*Slice
	unproxied map[Name]bool // Services that get no rules
	node      *Node
	versions  report.Versions
	counts    map[ipfamily.Family]int // of Services
	deleted   shrink.Deletions        // of Services and slices

	listedServices, listedSlices, listedNode bool
}

// Entry is a Service with the slices that name it. Service is nil if there is
// no such Service, or if it gets no rules.
type Entry struct {
	Service   *Service
	Slices    []*Slice
	Unproxied bool // the Service exists, and gets no rules
}

// Change says that a Service's rules may differ now.
type Change struct {
	Service   Name
	Families  []ipfamily.Family // those concerned
	Endpoints bool              // a slice changed, not the Service
	Triggered int64             // as in Slice, if that changed
}

// NewStore returns an empty Store.
func NewStore() *Store {
	return &Store{
		services: map[Name]*Service{}, slices: map[Name]*Slice{}, byService: map[Name][]*Slice{},
		unproxied: map[Name]bool{}, counts: map[ipfamily.Family]int{},
	}
}

// Apply takes in an Update, and returns what it really changed.
func (s *Store) Apply(u *Update) (changes []Change, nodeChanged bool) {
	before := s.size()
	apply(s.services, u.services, u.allServices, func(name Name, old, current *Service) {
		families := append(s.count(old, -1), s.count(current, +1)...)
		changes = append(changes, Change{Service: name, Families: families})
	})
	s.trackUnproxied(u)
	apply(s.slices, u.slices, u.allSlices, func(_ Name, old, current *Slice) {
		changes = s.reindex(changes, old, current)
	})
	if s.deleted += shrink.Deletions(max(before-s.size(), 0)); s.deleted.Due(s.size()) {
		s.services, s.slices, s.byService = shrink.Map(s.services), shrink.Map(s.slices), shrink.Map(s.byService)
		s.unproxied = shrink.Map(s.unproxied)
	}
	if u.hasNode {
		nodeChanged = !s.listedNode || !reflect.DeepEqual(s.node, u.node)
		s.node = u.node
	}
	s.versions = u.versionsAfter(s.versions)
	s.listedServices = s.listedServices || u.allServices
	s.listedSlices = s.listedSlices || u.allSlices
	s.listedNode = s.listedNode || u.hasNode
	return changes, nodeChanged
}

func (s *Store) size() int { return len(s.services) + len(s.slices) + len(s.unproxied) }

func (s *Store) trackUnproxied(u *Update) {
	if u.allServices {
		clear(s.unproxied)
	}
	for _, c := range u.services {
		if c.unproxied {
			s.unproxied[c.name] = true
		} else {
			delete(s.unproxied, c.name)
		}
	}
}

func apply[T Service | Slice](objects map[Name]*T, changes []change[T], complete bool, changed func(name Name, old, current *T)) {
	if complete && len(objects) > 0 {
		missing := maps.Clone(objects)
		for _, c := range changes {
			delete(missing, c.name)
		}
		for name, old := range missing {
			delete(objects, name)
			changed(name, old, nil)
		}
	}
	for _, c := range changes {
		old := objects[c.name]
		if reflect.DeepEqual(old, c.value) {
			continue
		}
		if c.value == nil {
			delete(objects, c.name)
		} else {
			objects[c.name] = c.value
		}
		changed(c.name, old, c.value)
	}
}

// count adds delta to the count of each family that service has, and returns those.
func (s *Store) count(service *Service, delta int) (families []ipfamily.Family) {
	for _, family := range ipfamily.All() {
		if service != nil && len(AddrsOf(service.ClusterIPs, family)) > 0 {
			s.counts[family] += delta
			families = append(families, family)
		}
	}
	return families
}

// reindex files a slice under its Service, which a label edit can change. The
// lists are copied on write, because Entries share them.
func (s *Store) reindex(changes []Change, old, current *Slice) []Change {
	if old != nil {
		s.byService[old.Service] = filter(s.byService[old.Service], func(other *Slice) bool { return other != old })
		if len(s.byService[old.Service]) == 0 {
			delete(s.byService, old.Service)
		}
		if current == nil || current.Service != old.Service || current.Family != old.Family {
			changes = append(changes, Change{Service: old.Service, Families: []ipfamily.Family{old.Family}, Endpoints: true})
		}
	}
	if current == nil {
		return changes
	}
	s.byService[current.Service] = append(slices.Clip(s.byService[current.Service]), current)
	c := Change{Service: current.Service, Families: []ipfamily.Family{current.Family}, Endpoints: true}
	if old == nil || old.Triggered != current.Triggered {
		c.Triggered = current.Triggered
	}
	return append(changes, c)
}

// Complete reports whether Services, slices and the Node were all listed.
func (s *Store) Complete() bool { return s.listedServices && s.listedSlices && s.listedNode }

// Versions returns the position in the API server's history that the Store is at.
func (s *Store) Versions() report.Versions { return s.versions }

// Entry returns the named Service and its slices.
func (s *Store) Entry(name Name) Entry {
	e := Entry{Service: s.services[name], Slices: s.byService[name]}
	e.Unproxied = e.Service == nil && s.unproxied[name]
	return e
}

// Names yields every Service's name, in no order.
func (s *Store) Names() iter.Seq[Name] { return maps.Keys(s.services) }

// Node returns nil if there is no such Node.
func (s *Store) Node() *Node { return s.node }

// Count returns the number of Services in a family.
func (s *Store) Count(family ipfamily.Family) int { return s.counts[family] }

// NodeMissing reports whether the Node is known not to exist.
func (s *Store) NodeMissing() bool { return s.listedNode && s.node == nil }
