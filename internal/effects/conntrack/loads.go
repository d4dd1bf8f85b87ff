package conntrack

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/model"
)

// Loads has the open connections that this node has sent to each endpoint. Count
// fills it. It is safe for concurrent use.
type Loads struct {
	mu        sync.Mutex
	flows     map[uint32]openFlow // by the entry's id
	endpoints map[target]*endpointLoad

	// Time goes by in windows, which are about as long as weights last.
	window       uint32
	windowStart  time.Time
	windowLength time.Duration
	listing      uint32 // how often the table was listed
}

type target struct {
	protocol uint8
	address  netip.AddrPort
}

type openFlow struct {
	to      *endpointLoad
	window  uint32 // in which it came
	listing uint32 // the last that had it, or came before it
	// heard says that its start was an event. If nobody listened then, its end may be none.
	heard bool
}

type endpointLoad struct {
	open          int32
	window        uint32
	opened, ended [2]int32 // in that window and the one before
}

// shortestWindow is the time in which new weights can follow a change.
const shortestWindow = 100 * time.Millisecond

// Of returns an endpoint's load.
func (l *Loads) Of(protocol model.Protocol, endpoint netip.AddrPort) model.Load {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.endpoints[target{uint8(protocol), endpoint}]
	if e == nil {
		return model.Load{}
	}
	e.moveTo(l.window)
	return model.Load{
		Open: int(e.open), Opened: int(max(e.opened[0], e.opened[1])), Ended: int(max(e.ended[0], e.ended[1])),
	}
}

// SetPace says how long weights last at present.
func (l *Loads) SetPace(length time.Duration) {
	l.locked(func() { l.windowLength = length })
}

func (l *Loads) locked(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
}

func (e *endpointLoad) moveTo(window uint32) {
	for range min(window-e.window, 2) {
		e.opened, e.ended = [2]int32{0, e.opened[0]}, [2]int32{0, e.ended[0]}
	}
	e.window = window
}

// The remaining methods need the lock.

func (l *Loads) reset() {
	l.flows, l.endpoints, l.listing = map[uint32]openFlow{}, map[target]*endpointLoad{}, 0
}

// advance starts a new window, if it is time. None is shorter than least.
func (l *Loads) advance(now time.Time, least time.Duration) {
	if passed := now.Sub(l.windowStart) / max(l.windowLength, least); passed > 0 {
		l.window, l.windowStart = l.window+uint32(min(passed, 2)), now
	}
}

// open records a flow, and reports whether it is new.
func (l *Loads) open(id uint32, to target, heard bool) bool {
	f, known := l.flows[id]
	if !known {
		f.to = l.endpoints[to]
		if f.to == nil {
			f.to = &endpointLoad{}
			l.endpoints[to] = f.to
		}
		f.to.moveTo(l.window)
		f.to.open++
		f.window = l.window - 1
		if heard || l.listing > 1 { // The first listing has flows of any age.
			f.window = l.window
			f.to.opened[0]++
		}
	}
	f.listing, f.heard = l.listing, f.heard || heard
	l.flows[id] = f
	return !known
}

// close forgets a flow, and reports whether it was open.
func (l *Loads) close(id uint32) bool {
	f, known := l.flows[id]
	if !known {
		return false
	}
	delete(l.flows, id)
	f.to.moveTo(l.window)
	f.to.open--
	if f.window == l.window {
		f.to.opened[0]--
	} else {
		f.to.ended[0]++
	}
	return true
}

// closeUnlisted follows a listing. It reports whether that lacked any flow, and
// whether any is left whose end may be no event.
func (l *Loads) closeUnlisted() (closed, unheard bool) {
	for id, f := range l.flows {
		if f.listing != l.listing {
			closed = l.close(id)
		} else if !f.heard {
			unheard = true
		}
	}
	return closed, unheard
}

// forgetIdle drops the endpoints that have had no connection for a while.
func (l *Loads) forgetIdle() {
	maps.DeleteFunc(l.endpoints, func(_ target, e *endpointLoad) bool {
		e.moveTo(l.window)
		return e.open == 0 && e.ended == [2]int32{}
	})
}
