package nodeport

import (
	"errors"
	"math"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// The first retries are quick and silent: a port that was just released may
	// live on for a moment in a forked child, or in a process that is exiting.
	firstRetry  = 5 * time.Millisecond
	silentUntil = 250 * time.Millisecond
	lastRetry   = 5 * time.Second
)

// failure is the retry state of a port that could not be bound.
type failure struct {
	err     error
	backoff wait.Backoff
	delay   time.Duration
	due     time.Time
	// reported is set once the failure has outlasted the silent retries.
	reported bool

	user      user
	checkedAt time.Time // when the socket table was last asked for the user
	freeSince time.Time // zero while a program's port is in use
}

// record notes the outcome of an attempt to bind the port or listen on it.
func (h *Holder) record(port Port, err error) {
	f := h.busy[port]
	if err == nil {
		if f != nil && f.reported {
			h.log.Info("Holding a port that was busy", "port", port)
		}
		delete(h.busy, port)
		return
	}
	h.unbind(port)
	if f == nil {
		f = &failure{backoff: wait.Backoff{Duration: firstRetry, Factor: 2, Cap: lastRetry, Steps: math.MaxInt}}
		h.busy[port] = f
	}
	f.err = err
	h.retryLater(port, f)
}

func (h *Holder) retryLater(port Port, f *failure) {
	f.delay = f.backoff.Step()
	f.due = time.Now().Add(f.delay)
	h.retryBy(f.due)
	switch {
	case f.delay <= silentUntil || f.reported:
		return
	case f.user == program:
		h.log.Error(f.err, "Cannot hold a port; leaving it to the program that has it", "port", port, "untilFreeFor",
			h.grace)
	default:
		h.log.Error(f.err, "Cannot hold a port; will keep trying", "port", port)
	}
	f.reported = true
}

func (h *Holder) retryBy(due time.Time) {
	if !h.retryAt.IsZero() && !due.Before(h.retryAt) {
		return
	}
	h.retryAt = due
	if h.retryTimer == nil {
		h.retryTimer = time.AfterFunc(time.Until(due), h.retry)
	} else {
		h.retryTimer.Reset(time.Until(due))
	}
}

// dueAt lets ports that are nearly due come along, so that many share one wake-up.
func (f *failure) dueAt(now time.Time) bool { return f.due.Sub(now) <= f.delay/4 }

// beginRetry makes Close wait for a retry, which opens files and sockets. It returns false after Close.
func (h *Holder) beginRetry() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.running.Add(1)
	}
	return !h.closed
}

func (h *Holder) retry() {
	if !h.beginRetry() {
		return
	}
	defer h.running.Done()
	now := time.Now()
	h.identifyUsers(now)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.retryAt = time.Time{}
	for port, f := range h.busy {
		switch {
		case !f.dueAt(now):
			h.retryBy(f.due)
		case f.user == program && !h.abandoned(port, f):
			h.retryLater(port, f)
		default:
			h.acquire(port)
		}
	}
}

// abandoned reports whether a program's port was free at every look for the whole
// grace period. A look binds the port, and gives it back at once.
func (h *Holder) abandoned(port Port, f *failure) bool {
	if err := tryBind(port); err != nil {
		if errors.Is(err, unix.EADDRINUSE) {
			f.freeSince = time.Time{}
		}
		return false
	}
	if f.freeSince.IsZero() {
		f.freeSince = time.Now()
	}
	return time.Since(f.freeSince) >= h.grace
}
