package nodeport

import (
	"cmp"
	"time"
)

// Spare leaves a port number to its rightful user, on every address: the Holder
// gives it up if it has it, and does not bind it until Unspare. Stats repeats the
// reason for as long as such a port is reserved.
func (h *Holder) Spare(number Number, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.spared[number] = reason
	for _, port := range h.reserved[number] {
		f := cmp.Or(h.busy[port], h.parked[port])
		if h.drop(port); f != nil && f.user == program {
			h.parked[port] = f
		}
	}
	h.fill()
}

// Unspare undoes Spare. A port that was left to a program before still is, and its
// grace period starts anew.
func (h *Holder) Unspare(number Number) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, was := h.spared[number]; !was {
		return
	}
	delete(h.spared, number)
	if _, still := h.whySpared(number); still {
		return
	}
	for _, port := range h.reserved[number] {
		if f := h.parked[port]; f != nil {
			delete(h.parked, port)
			h.busy[port], f.freeSince = f, time.Time{}
			h.retryLater(port, f)
		} else {
			h.acquire(port)
		}
	}
}

func (h *Holder) whySpared(number Number) (reason string, spared bool) {
	if h.never.Contains(number.Port) {
		return "listed as never to hold", true
	}
	reason, spared = h.spared[number]
	return reason, spared
}
