package nodeport

// Spare leaves a port number to its rightful user, on every address: the Holder
// gives it up if it has it, and does not bind it until Unspare. Stats repeats the
// reason for as long as such a port is reserved.
func (h *Holder) Spare(number Number, reason string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.spared[number] = reason
	for _, port := range h.reserved[number] {
		h.drop(port)
	}
	h.fill()
}

// Unspare undoes Spare.
func (h *Holder) Unspare(number Number) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, was := h.spared[number]; !was {
		return
	}
	delete(h.spared, number)
	for _, port := range h.reserved[number] {
		if _, still := h.whySpared(number); !still {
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
