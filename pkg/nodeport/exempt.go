package nodeport

import (
	"cmp"
	"time"
)

// Exempt leaves a port number to its rightful user, on every address: the Holder
// gives it up if it has it, and does not bind it until Unexempt. Stats repeats the
// reason for as long as such a port is reserved.
func (h *Holder) Exempt(number Number, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.exempt[number] = reason
	for _, port := range h.reserved[number] {
		f := cmp.Or(h.busy[port], h.busyBeforeExempt[port])
		h.drop(port)
		if f != nil && f.user == program {
			h.busyBeforeExempt[port] = f
		}
	}
	h.acquireLeftOut()
}

// Unexempt undoes Exempt. A port that was left to a program before still is, and its
// grace period starts anew.
func (h *Holder) Unexempt(number Number) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, was := h.exempt[number]; !was {
		return
	}
	delete(h.exempt, number)
	if _, still := h.whyExempt(number); still {
		return
	}
	for _, port := range h.reserved[number] {
		if f := h.busyBeforeExempt[port]; f != nil {
			delete(h.busyBeforeExempt, port)
			h.busy[port], f.freeSince = f, time.Time{}
			h.retryLater(port, f)
		} else {
			h.acquire(port)
		}
	}
}

func (h *Holder) whyExempt(number Number) (reason string, exempt bool) {
	if h.never.Contains(number.Port) {
		return "listed as never to hold", true
	}
	reason, exempt = h.exempt[number]
	return reason, exempt
}
