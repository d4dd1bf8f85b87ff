package conntrack

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/model"
	"github.com/sluice/sluice/internal/shrink"
)

const (
	// lateEntryDelay covers a packet that met the old rules, but whose entry appears
	// only after a pass has gone by. A change is forgotten only after a pass that
	// began this much later.
	lateEntryDelay = 250 * time.Millisecond
	// maxPortFilters is how many dumps of one UDP port each are made in place of
	// one dump of all. Each walks the whole table, but copies only its matches.
	maxPortFilters = 3
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// change is why a frontend's entries may be stale.
type change struct {
	at time.Time
	// appeared is when the frontend was first seen, until a pass has dealt with that.
	// Where its flows went before is unknown.
	appeared time.Time
	// withdrawn says when endpoints left. Deleting only flows to these spares
	// those to an endpoint that is in the kernel already, but not yet in Set.
	withdrawn map[netip.AddrPort]time.Time
}

// route is where a frontend sent a flow.
type route struct {
	frontend Frontend
	backend  netip.AddrPort
}

// state knows the committed frontends, and decides which entries are stale.
type state struct {
	mu        sync.Mutex
	serving   map[Frontend][]netip.AddrPort
	deleted   shrink.Deletions // from serving
	nodeAddrs map[netip.Addr]bool
	isLocal   func(netip.Addr) bool // nil unless NodePorts are served on every local address
	routed    map[netip.Addr]bool   // what isLocal has said in this pass
	changes   map[Frontend]*change
	rescanAt  time.Time // While set, every frontend counts as just appeared.
	started   bool
	news      bool // There are changes that no commit has announced.

	// Writes are numbered. While one has begun that is not yet recorded, a route
	// to an unknown backend may be that write's, and its judgement waits for it.
	begun, recorded uint64
	deferred        map[route]uint64
}

func newState() *state {
	return &state{
		serving: map[Frontend][]netip.AddrPort{}, changes: map[Frontend]*change{}, deferred: map[route]uint64{},
	}
}

// Set records the endpoints that a frontend's flows may keep, after its rules
// were committed. The slice is sorted by AddrPort.Compare, and never changes.
func (s *state) Set(f Frontend, serving []netip.AddrPort) {
	if !cleaned(f.Protocol) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	old, known := s.serving[f]
	s.serving[f] = serving
	switch {
	case !known && s.started:
		c := s.touch(f)
		c.appeared = c.at
	case known && len(old) == 0 && len(serving) > 0:
		s.touch(f)
	}
	for _, endpoint := range old {
		for len(serving) > 0 && serving[0].Compare(endpoint) < 0 {
			serving = serving[1:]
		}
		if len(serving) == 0 || serving[0] != endpoint {
			s.withdraw(f, endpoint)
		}
	}
}

// Remove records that a frontend's rules are gone. Its flows to the endpoints in
// last, or to any that Set gave it, are deleted; any other flow stays, since the
// address may now be another program's.
func (s *state) Remove(f Frontend, last []netip.AddrPort) {
	if !cleaned(f.Protocol) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.withdraw(f, last...)
	s.withdraw(f, s.serving[f]...)
	delete(s.serving, f)
	s.deleted++
	if s.deleted.Due(len(s.serving)) {
		s.serving = shrink.Map(s.serving)
	}
}

func (s *state) withdraw(f Frontend, endpoints ...netip.AddrPort) {
	for _, endpoint := range endpoints {
		c := s.touch(f)
		if c.withdrawn == nil {
			c.withdrawn = map[netip.AddrPort]time.Time{}
		}
		c.withdrawn[endpoint] = c.at
	}
}

func (s *state) touch(f Frontend) *change {
	c := s.changes[f]
	if c == nil {
		c = &change{}
		s.changes[f] = c
	}
	c.at, s.news = time.Now(), true
	return c
}

// SetNodePortAddresses records the local addresses on which NodePorts are
// served. An IPv4 loopback address stands for all of 127.0.0.0/8.
func (s *state) SetNodePortAddresses(addrs []netip.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.nodeAddrs
	s.nodeAddrs = make(map[netip.Addr]bool, len(addrs))
	for _, addr := range addrs {
		addr = nodeAddrKey(addr)
		s.nodeAddrs[addr] = true
		if !old[addr] {
			s.rescanAt, s.news = time.Now(), true
		}
	}
}

// SetLocal says that NodePorts are also served wherever isLocal holds, as on an
// address that only a route makes the node's. With nil they are not.
func (s *state) SetLocal(isLocal func(netip.Addr) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isLocal = isLocal
}

func cleaned(protocol uint8) bool {
	return protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_UDP
}

func nodeAddrKey(addr netip.Addr) netip.Addr {
	if addr.Is4() && addr.IsLoopback() {
		return loopback
	}
	return addr
}

// Rescan makes the next Commit examine every frontend's flows, as the first one
// does. It is for repairs: flows may have begun while rules were missing.
func (s *state) Rescan() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rescanAt, s.news = time.Now(), true
}

// begin returns the number of a write that is about to change the kernel.
func (s *state) begin() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.begun++
	return s.begun
}

// end follows all that a write has set, and reports whether it shows that a
// pass has spared stale flows.
func (s *state) end(write uint64) (skipped bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.recorded = write
	for r, awaited := range s.deferred {
		if awaited > write {
			continue
		}
		delete(s.deferred, r)
		if !model.Contains(s.serving[r.frontend], r.backend) {
			s.withdraw(r.frontend, r.backend)
			skipped = true
		}
	}
	return skipped
}

// commit reports whether a pass is needed.
func (s *state) commit() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.started {
		s.started, s.rescanAt, s.news = true, time.Now(), true
	}
	news := s.news
	s.news = false
	return news
}

func (s *state) passDue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.changes) > 0 || !s.rescanAt.IsZero()
}

// passed forgets the changes that a complete pass, begun at start, has dealt with.
func (s *state) passed(start time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	horizon := start.Add(-lateEntryDelay)
	if !s.rescanAt.After(horizon) {
		s.rescanAt = time.Time{}
	}
	for f, c := range s.changes {
		if !c.at.After(horizon) {
			delete(s.changes, f)
			continue
		}
		if !c.appeared.After(horizon) {
			c.appeared = time.Time{}
		}
		maps.DeleteFunc(c.withdrawn, func(_ netip.AddrPort, at time.Time) bool { return !at.After(horizon) })
	}
	if len(s.changes) == 0 { // Maps never shrink, and changes pile up while passes rest.
		s.changes = map[Frontend]*change{}
	}
}

// filters returns the dumps that cover every entry that may be stale.
func (s *state) filters() []filter {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.routed = nil // A pass begins.
	var (
		tcp, tcpNodePort bool
		udp              []filter
	)
	cover := func(f Frontend) {
		one := filter{protocol: f.Protocol, port: f.Port}
		if f.Protocol == unix.IPPROTO_TCP {
			tcp, tcpNodePort = true, tcpNodePort || !f.Addr.IsValid()
		} else if len(udp) <= maxPortFilters && !slices.Contains(udp, one) {
			udp = append(udp, one)
		}
	}
	for f := range s.changes {
		cover(f)
	}
	if !s.rescanAt.IsZero() {
		for f := range s.serving {
			cover(f)
		}
	}
	if len(udp) > maxPortFilters {
		udp = []filter{{protocol: unix.IPPROTO_UDP}}
	}
	var all []filter
	if tcp {
		all = append(all, filter{protocol: unix.IPPROTO_TCP, without: statusSeenReply})
	}
	if tcpNodePort && !s.rescanAt.IsZero() {
		all = append(all, filter{protocol: unix.IPPROTO_TCP, without: statusDstNAT})
	}
	return append(all, udp...)
}

// stale reports whether the flow's entry should go. That of an answered TCP
// connection stays all the same while the node has its socket.
func (s *state) stale(f flow) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.protocol == unix.IPPROTO_TCP && f.replied {
		return !s.rescanAt.IsZero() && s.bypassesNodePort(f)
	}
	keep, drop := s.judge(Frontend{f.protocol, f.dst.Addr(), f.dst.Port()}, f)
	listed := s.nodeAddrs[nodeAddrKey(f.dst.Addr())]
	if keep || !listed && s.isLocal == nil {
		return drop
	}
	keepNodePort, dropNodePort := s.judge(Frontend{Protocol: f.protocol, Port: f.dst.Port()}, f)
	asNodePort := (drop || dropNodePort) && !keepNodePort
	// The kernel is asked only where its answer matters.
	if asNodePort != drop && (listed || s.routedHere(f.dst.Addr())) {
		return asNodePort
	}
	return drop
}

// routedHere reports whether NodePorts are served on an address that is on none of the node's links.
func (s *state) routedHere(addr netip.Addr) bool {
	local, known := s.routed[addr]
	if !known {
		if s.routed == nil {
			s.routed = map[netip.Addr]bool{}
		}
		local = !addr.IsLoopback() && s.isLocal(addr)
		s.routed[addr] = local
	}
	return local
}

// bypassesNodePort reports whether the node itself answered a flow to a NodePort.
//
// A held port does that while the rules are missing, and then resets the connection.
// If the last rule that needs conntrack has gone by then, the kernel does not see
// the reset. The entry stays for days, and leads the next connection from the same
// address and port past the rules.
func (s *state) bypassesNodePort(f flow) bool {
	if f.backend != f.dst || !s.nodeAddrs[nodeAddrKey(f.dst.Addr())] {
		return false
	}
	serving, live := s.serving[Frontend{Protocol: f.protocol, Port: f.dst.Port()}]
	return live && !model.Contains(serving, f.backend)
}

// judge gives one frontend's view of a flow. It may have none.
func (s *state) judge(frontend Frontend, f flow) (keep, drop bool) {
	serving, live := s.serving[frontend]
	if model.Contains(serving, f.backend) {
		return true, false
	}
	var c change
	if known := s.changes[frontend]; known != nil {
		c = *known
	}
	_, withdrawn := c.withdrawn[f.backend]
	rescanning, untranslated := !s.rescanAt.IsZero(), f.backend == f.dst
	switch {
	case withdrawn || !live:
		return false, withdrawn
	case untranslated:
		return false, rescanning || !c.at.IsZero()
	case !rescanning && c.appeared.IsZero():
		return false, false
	case s.begun > s.recorded:
		r := route{frontend, f.backend}
		s.deferred[r] = cmp.Or(s.deferred[r], s.begun)
		return false, false
	}
	return false, true
}
