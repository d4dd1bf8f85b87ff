package nodeport

// Yielded says, for each port that is left to a program, whether it was last seen free.
func (h *Holder) Yielded() (free []bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, f := range h.busy {
		if f.user == program {
			free = append(free, !f.freeSince.IsZero())
		}
	}
	return free
}

// BetweenLooks runs f while the Holder has bound no port just to see whether it is free.
func (h *Holder) BetweenLooks(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}
