package nodeport

import "time"

const (
	// The first retries are quick and silent: a port that was just released may
	// live on for a moment in a forked child, or in a process that is exiting.
	firstRetry  = 5 * time.Millisecond
	silentUntil = 250 * time.Millisecond
	lastRetry   = 5 * time.Second
)

// failure is the retry state of a port that could not be bound.
type failure struct {
	err      error
	delay    time.Duration
	due      time.Time
	reported bool
}

// settle records the outcome of an attempt to bind the port or listen on it.
func (h *Holder) settle(port Port, err error) {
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
		f = &failure{}
		h.busy[port] = f
	}
	f.err = err
	f.delay = min(max(2*f.delay, firstRetry), lastRetry)
	f.due = time.Now().Add(f.delay)
	if f.delay > silentUntil && !f.reported {
		f.reported = true
		h.log.Error(err, "Cannot hold a port; will keep trying", "port", port)
	}
	h.retryBy(f.due)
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

func (h *Holder) retry() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.retryAt = time.Time{}
	now := time.Now()
	for port, f := range h.busy {
		// Ports that are nearly due come along, so that many share one wake-up.
		if f.due.Sub(now) <= f.delay/4 {
			h.acquire(port)
		} else {
			h.retryBy(f.due)
		}
	}
}
