package model

import (
	"maps"
	"net/netip"
	"time"
)

// Warmups knows since when the endpoints of Services with a slow start are ready.
// The objects do not say, so it counts from when it sees the change. Those that are
// ready when it first sees their Service are warm. It is not safe for concurrent use.
type Warmups struct {
	ready   map[Name]map[netip.Addr]bool // of each Service with a slow start
	warming map[Name]*warmup
}

// warmup has a Service's new endpoints.
type warmup struct {
	duration time.Duration
	since    map[netip.Addr]time.Time
	// warmth is as of the last Advance. It is replaced, never changed.
	warmth map[netip.Addr]int
}

// NewWarmups returns Warmups that have seen no Service.
func NewWarmups() *Warmups {
	return &Warmups{ready: map[Name]map[netip.Addr]bool{}, warming: map[Name]*warmup{}}
}

// Follow takes the objects after some changes. Until they are Complete, nothing is new.
func (w *Warmups) Follow(objects Snapshot, changes []Change, wasComplete bool, now time.Time) {
	seen := map[Name]bool{}
	for _, change := range changes {
		name := change.Service
		if change.Endpoints && w.ready[name] == nil || seen[name] {
			continue
		}
		if service, _ := objects.services.Get(name); service == nil || service.SlowStart == 0 {
			delete(w.ready, name)
			delete(w.warming, name)
			continue
		}
		if !wasComplete {
			delete(w.ready, name)
		}
		seen[name] = true
		w.follow(objects.Entry(name), now)
	}
}

func (w *Warmups) follow(e Entry, now time.Time) {
	name, ready := e.Service.Name, map[netip.Addr]bool{}
	for _, slice := range e.Slices {
		for _, endpoint := range slice.Endpoints {
			if endpoint.Ready {
				ready[endpoint.Addr] = true
			}
		}
	}
	before, up := w.ready[name], w.warming[name]
	if up == nil {
		up = &warmup{since: map[netip.Addr]time.Time{}}
	}
	maps.DeleteFunc(up.since, func(addr netip.Addr, _ time.Time) bool { return !ready[addr] })
	for addr := range ready {
		if before != nil && !before[addr] {
			up.since[addr] = now
		}
	}
	up.duration, w.ready[name], w.warming[name] = e.Service.SlowStart, ready, up
	w.advance(name, now)
}

// advance reports whether some endpoint's warmth has changed.
func (w *Warmups) advance(name Name, now time.Time) bool {
	up := w.warming[name]
	before, warmth := up.warmth, make(map[netip.Addr]int, len(up.since))
	for addr, since := range up.since {
		if age := now.Sub(since); age < up.duration {
			warmth[addr] = 1 + int((FullWarmth-1)*age/up.duration)
		} else {
			delete(up.since, addr)
		}
	}
	up.warmth = warmth
	if len(warmth) == 0 {
		delete(w.warming, name)
	}
	return !maps.Equal(before, warmth)
}

// Advance returns the Services of which some endpoint has become warmer.
func (w *Warmups) Advance(now time.Time) (warmer []Name) {
	for name := range w.warming {
		if w.advance(name, now) {
			warmer = append(warmer, name)
		}
	}
	return warmer
}

// UnderWay reports whether any endpoint is still warming up.
func (w *Warmups) UnderWay() bool { return len(w.warming) > 0 }

// Of returns a Service's Observed.Warmth as it is now. Any goroutine may call that.
func (w *Warmups) Of(name Name) func(netip.Addr) int {
	up := w.warming[name]
	if up == nil {
		return nil
	}
	warmth := up.warmth
	return func(addr netip.Addr) int {
		if level, isNew := warmth[addr]; isNew {
			return level
		}
		return FullWarmth
	}
}
