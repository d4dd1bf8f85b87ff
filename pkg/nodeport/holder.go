package nodeport

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// minFreeDescriptors is the least that a Holder leaves to other uses.
const minFreeDescriptors = 256

// Holder holds ports. Its methods are safe for concurrent use, never wait for
// the network, and do nothing after Close.
type Holder struct {
	mode   Mode
	onHit  func(Port, int)
	log    klog.Logger
	never  Ranges
	grace  time.Duration
	budget int
	poller *poller // Nil unless the mode is AcceptClose.
	// running counts the poller and any retry.
	running sync.WaitGroup

	mu     sync.Mutex
	closed bool
	// A reserved port is exempt, or else in exactly one of held, busy and leftOut.
	reserved map[Number][]Port
	exempt   map[Number]string
	held     map[Port]socket
	busy     map[Port]*failure
	leftOut  map[Port]struct{}
	// busyBeforeExempt has the exempt ports that a program had, for when they are no longer exempt.
	busyBeforeExempt map[Port]*failure
	// shouldListen has the ports that should listen; listening, by descriptor, those that do.
	shouldListen map[Port]struct{}
	listening    map[int]Port

	released    map[Number]time.Time
	lastRelease time.Time

	retryTimer *time.Timer
	retryAt    time.Time // Zero while the timer is idle.
	loggedFull bool
	hits       uint64
}

// New returns a Holder that logs to ctx's logger. The caller must Close it.
func New(ctx context.Context, cfg Config) (*Holder, error) {
	mode := cmp.Or(cfg.Mode, AcceptClose)
	if mode != AcceptClose && mode != Reserve && mode != Off {
		return nil, fmt.Errorf("unknown mode %q: want %s, %s or %s", mode, AcceptClose, Reserve, Off)
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return nil, fmt.Errorf("read the descriptor limit: %w", err)
	}
	descriptors := int(min(limit.Cur, math.MaxInt32))
	h := &Holder{
		mode:             mode,
		onHit:            cfg.OnHit,
		log:              klog.FromContext(ctx),
		budget:           descriptors - max(descriptors/4, minFreeDescriptors),
		never:            slices.Clone(cfg.Never),
		grace:            cmp.Or(cfg.Grace, defaultGrace),
		reserved:         map[Number][]Port{},
		exempt:           map[Number]string{},
		held:             map[Port]socket{},
		busy:             map[Port]*failure{},
		leftOut:          map[Port]struct{}{},
		busyBeforeExempt: map[Port]*failure{},
		shouldListen:     map[Port]struct{}{},
		listening:        map[int]Port{},
	}
	if mode == AcceptClose {
		var err error
		h.poller, err = newPoller()
		if err != nil {
			return nil, fmt.Errorf("watch held ports: %w", err)
		}
		h.running.Go(func() { h.poller.run(h.serve) })
	}
	return h, nil
}

// Reserve binds the port, unless it is reserved already. TCP connections to it
// are still refused. A failure is logged once, shown in Stats, and retried
// until the port is released. A port that a program has is left to it until it
// has been free for Config.Grace.
func (h *Holder) Reserve(port Port) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reserve(port)
}

// Listen reserves the port and, once it is bound, accepts and closes whatever
// reaches it. In Reserve mode it only reserves.
func (h *Holder) Listen(port Port) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reserve(port)
	if _, already := h.shouldListen[port]; already || h.closed || h.mode != AcceptClose {
		return
	}
	h.shouldListen[port] = struct{}{}
	if _, ok := h.held[port]; ok {
		h.record(port, h.listen(port))
	}
}

// Pause undoes Listen, and keeps the port.
func (h *Holder) Pause(port Port) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.shouldListen, port)
	h.pause(port)
}

// Release gives the port up.
func (h *Holder) Release(port Port) {
	h.mu.Lock()
	defer h.mu.Unlock()
	number := port.Number()
	h.reserved[number] = slices.DeleteFunc(h.reserved[number], func(p Port) bool { return p == port })
	if len(h.reserved[number]) == 0 {
		delete(h.reserved, number)
	}
	delete(h.shouldListen, port)
	h.drop(port)
	h.acquireLeftOut()
}

// drop ends the holding of a port, or the attempts at it.
func (h *Holder) drop(port Port) {
	h.unbind(port)
	delete(h.busy, port)
	delete(h.leftOut, port)
	delete(h.busyBeforeExempt, port)
}

// acquireLeftOut gives free descriptors to ports that were left out.
func (h *Holder) acquireLeftOut() {
	for next := range h.leftOut {
		if h.full() {
			break
		}
		h.acquire(next)
	}
}

// Stats returns the Holder's state.
func (h *Holder) Stats() Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	stats := Stats{Held: len(h.held), LeftOut: len(h.leftOut), Hits: h.hits}
	for port, f := range h.busy {
		stats.Busy = append(stats.Busy, BusyPort{port, f.err})
	}
	for number := range h.reserved {
		if reason, exempt := h.whyExempt(number); exempt {
			stats.Exempt = append(stats.Exempt, ExemptPort{number, reason})
		}
	}
	slices.SortFunc(stats.Exempt, func(a, b ExemptPort) int { return a.Number.compare(b.Number) })
	slices.SortFunc(stats.Busy, func(a, b BusyPort) int { return a.Port.compare(b.Port) })
	return stats
}

// Close releases every port. OnHit is not called after it returns.
func (h *Holder) Close() {
	h.mu.Lock()
	h.closed = true
	for port := range h.held {
		h.unbind(port)
	}
	clear(h.reserved)
	clear(h.busy)
	clear(h.leftOut)
	if h.retryTimer != nil {
		h.retryTimer.Stop()
	}
	h.mu.Unlock()
	if h.poller != nil {
		h.poller.close()
	}
	h.running.Wait()
}

func (h *Holder) reserve(port Port) {
	number := port.Number()
	if h.closed || h.mode == Off || slices.Contains(h.reserved[number], port) {
		return
	}
	h.reserved[number] = append(h.reserved[number], port)
	if _, exempt := h.whyExempt(number); !exempt {
		h.acquire(port)
	}
}

func (h *Holder) full() bool { return len(h.held) >= h.budget }

// acquire tries to bind a port, and files it under held, busy or leftOut.
func (h *Holder) acquire(port Port) {
	if h.full() {
		delete(h.busy, port)
		h.leftOut[port] = struct{}{}
		if !h.loggedFull {
			h.loggedFull = true
			h.log.Error(nil,
				"Too few file descriptors to hold every port; raise the limit (RLIMIT_NOFILE) to hold the rest",
				"held", len(h.held))
		}
		return
	}
	delete(h.leftOut, port)
	s, err := bind(port)
	if err == nil {
		h.held[port] = s
		if _, ok := h.shouldListen[port]; ok {
			err = h.listen(port)
		}
	}
	h.record(port, err)
}

func (h *Holder) listen(port Port) error {
	s := h.held[port]
	if err := s.listen(); err != nil {
		return err
	}
	h.listening[s.fd] = port
	return h.poller.add(s.fd)
}

func (h *Holder) pause(port Port) {
	if s, ok := h.held[port]; ok && h.listening[s.fd] == port {
		delete(h.listening, s.fd)
		h.poller.remove(s.fd)
		s.pause()
	}
}

func (h *Holder) unbind(port Port) {
	if s, ok := h.held[port]; ok {
		h.pause(port)
		s.close()
		delete(h.held, port)
		h.noteRelease(port)
	}
}

func (h *Holder) serve(fd int) {
	if port, hits := h.drain(fd); hits > 0 && h.onHit != nil {
		h.onHit(port, hits)
	}
}

// drain holds the lock while it uses fd, which could otherwise be closed and reused.
func (h *Holder) drain(fd int) (Port, int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	port, ok := h.listening[fd]
	if !ok {
		return Port{}, 0
	}
	n := h.held[port].drain()
	if n == 0 {
		return Port{}, 0
	}
	h.hits += uint64(n)
	return port, n
}
