package model

import (
	"iter"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/model/cow"
	"github.com/sluice/sluice/pkg/ipfamily"
	"github.com/sluice/sluice/pkg/report"
)

// Store is the cluster's current state. It belongs to one goroutine; others get a Copy.
type Store struct {
	Snapshot
	slices cow.Map[Name, *Slice]
	nodes  cow.Map[Name, *[]netip.Addr]
}

// Snapshot is the part of a Store that is for reading. What it returns is
// immutable and may be kept.
type Snapshot struct {
	services  cow.Map[Name, *Service]
	byService cow.Map[*Slice, struct{}] // sorted by Service, then name
	unproxied cow.Map[Name, bool]       // Services that get no rules
	ranges    cow.Map[Name, *[]netip.Prefix]
	node      *Node
	counts    map[ipfamily.Family]int // of Services
	versions  report.Versions

	apiServers []netip.AddrPort
	gateway    gateway

	nodeAddresses NodeAddresses

	listedServices, listedSlices, listedNode bool
}

// Entry is a Service with the slices that name it. Service is nil if there is
// no such Service, or if it gets no rules.
type Entry struct {
	Service   *Service
	Slices    []*Slice
	Unproxied bool // the Service exists, and gets no rules

	apiServers []netip.AddrPort
}

// Change says that a Service's rules may differ now.
type Change struct {
	Service   Name
	Families  []ipfamily.Family // those concerned
	Endpoints bool              // a slice changed, not the Service
	Triggered int64             // as in Slice, if that changed

	removed, added *Slice // the versions of a slice that the Service lost and gained
}

func compareSlices(a, b *Slice) int {
	if c := CompareNames(a.Service, b.Service); c != 0 {
		return c
	}
	return strings.Compare(a.Name, b.Name)
}

// NewStore returns an empty Store.
func NewStore() *Store {
	nodes := cow.New[Name, *[]netip.Addr](CompareNames)
	return &Store{slices: cow.New[Name, *Slice](CompareNames), nodes: nodes, Snapshot: Snapshot{
		services: cow.New[Name, *Service](CompareNames), byService: cow.New[*Slice, struct{}](compareSlices),
		unproxied: cow.New[Name, bool](CompareNames), ranges: cow.New[Name, *[]netip.Prefix](CompareNames),
		counts: map[ipfamily.Family]int{},
	}}
}

// Copy returns, in constant time, a Snapshot that any goroutine may read.
func (s *Store) Copy() Snapshot {
	c := s.Snapshot
	c.services = s.services.Snapshot()
	c.byService = s.byService.Snapshot()
	c.unproxied = s.unproxied.Snapshot()
	c.counts = maps.Clone(s.counts)
	c.ranges = s.ranges.Snapshot()
	return c
}

// Apply takes in an Update, and returns what it really changed. nodeChanged is
// for what concerns no one Service: the Node, the ServiceCIDRs and the API servers.
func (s *Store) Apply(u *Update) (changes []Change, nodeChanged bool) {
	apply(s.services, u.services, func(name Name, old, current *Service) {
		families := append(s.count(old, -1), s.count(current, +1)...)
		changes = append(changes, Change{Service: name, Families: families})
	})
	s.trackUnproxied(u)
	apply(s.slices, u.slices, func(_ Name, old, current *Slice) {
		changes = s.reindex(changes, old, current)
	})
	if u.hasNode {
		nodeChanged = !s.listedNode || !reflect.DeepEqual(s.node, u.node)
		s.node = u.node
	}
	apply(s.ranges, u.ranges, func(Name, *[]netip.Prefix, *[]netip.Prefix) { nodeChanged = true })
	if u.apiServers != nil {
		changes, nodeChanged = append(changes, s.setAPIServers(u.apiServers)...), true
	}
	nodeChanged = s.applyNodeAddresses(u) || nodeChanged
	s.followGateway(changes)
	s.versions = u.versionsAfter(s.versions)
	s.listedServices = s.listedServices || u.services.complete
	s.listedSlices = s.listedSlices || u.slices.complete
	s.listedNode = s.listedNode || u.hasNode
	return changes, nodeChanged
}

func (s *Store) trackUnproxied(u *Update) {
	if u.services.complete {
		s.unproxied = cow.New[Name, bool](CompareNames)
	}
	for _, c := range u.services.changes {
		if c.unproxied {
			s.unproxied.Set(c.name, true)
		} else {
			s.unproxied.Delete(c.name)
		}
	}
}

func apply[T object](objects cow.Map[Name, *T], l list[T], changed func(name Name, old, current *T)) {
	if l.complete && objects.Len() > 0 {
		missing := maps.Collect(objects.All())
		for _, c := range l.changes {
			delete(missing, c.name)
		}
		for name, old := range missing {
			objects.Delete(name)
			changed(name, old, nil)
		}
	}
	for _, c := range l.changes {
		old, _ := objects.Get(c.name)
		if reflect.DeepEqual(old, c.value) {
			continue
		}
		if c.value == nil {
			objects.Delete(c.name)
		} else {
			objects.Set(c.name, c.value)
		}
		changed(c.name, old, c.value)
	}
}

// count adds delta to the count of each family that service has, and returns those.
func (s *Store) count(service *Service, delta int) (families []ipfamily.Family) {
	for _, family := range ipfamily.All() {
		if service.InFamily(family) {
			s.counts[family] += delta
			families = append(families, family)
		}
	}
	return families
}

// reindex files a slice under its Service, which a label edit can change.
func (s *Store) reindex(changes []Change, old, current *Slice) []Change {
	if old != nil && (current == nil || current.Service != old.Service || current.Family != old.Family) {
		s.byService.Delete(old)
		changes = append(changes, Change{
			Service: old.Service, Families: []ipfamily.Family{old.Family}, Endpoints: true, removed: old,
		})
	}
	if current == nil {
		return changes
	}
	c := Change{Service: current.Service, Families: []ipfamily.Family{current.Family}, Endpoints: true, added: current}
	if _, replaced := s.byService.Get(current); replaced {
		c.removed = old
	}
	s.byService.Set(current, struct{}{})
	if old == nil || old.Triggered != current.Triggered {
		c.Triggered = current.Triggered
	}
	return append(changes, c)
}

// Complete reports whether Services, slices and the Node were all listed.
func (s Snapshot) Complete() bool { return s.listedServices && s.listedSlices && s.listedNode }

// Versions returns the position in the API server's history that the Store is at.
func (s Snapshot) Versions() report.Versions { return s.versions }

// Entry returns the named Service and its slices.
func (s Snapshot) Entry(name Name) Entry {
	e := Entry{apiServers: s.apiServers}
	e.Service, _ = s.services.Get(name)
	for slice := range s.byService.From(&Slice{Service: name}) {
		if slice.Service != name {
			break
		}
		e.Slices = append(e.Slices, slice)
	}
	if name == s.gateway.service && !slices.ContainsFunc(e.Slices, hasReady) &&
		slices.ContainsFunc(s.gateway.slices, hasReady) {
		e.Slices = s.gateway.slices
	}
	if e.Service == nil {
		e.Unproxied, _ = s.unproxied.Get(name)
	}
	return e
}

// Names yields every Service's name, sorted.
func (s Snapshot) Names() iter.Seq[Name] {
	return func(yield func(Name) bool) {
		for name := range s.services.All() {
			if !yield(name) {
				return
			}
		}
	}
}

// Node returns nil if there is no such Node.
func (s Snapshot) Node() *Node { return s.node }

// Count returns the number of Services in a family.
func (s Snapshot) Count(family ipfamily.Family) int { return s.counts[family] }

// NodeMissing reports whether the Node is known not to exist.
func (s Snapshot) NodeMissing() bool { return s.listedNode && s.node == nil }
