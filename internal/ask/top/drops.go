package top

import "time"

const (
	// retryTime is how long a client may repeat its SYN.
	retryTime = 3 * time.Minute
	// maxArrivals bounds the memory for a flood of connects that are dropped.
	maxArrivals = 1 << 17
)

// An arrival is a TCP connect to a Service that the node is not known to have sent on
// or refused. Conntrack takes an entry only after the last rule, so without one it was dropped.
type arrival struct {
	service string
	attempt uint32
	at      time.Time
	counted bool
}

// connect takes a SYN. It reports whether there was room for it.
func (t *tally) connect(c connection, attempt uint32, now time.Time) (kept bool) {
	service := t.owners.of(c)
	if earlier, found := t.arrivals[c]; service == "" || t.recall(c) != nil || found && earlier.attempt == attempt {
		return true
	}
	if len(t.arrivals) >= maxArrivals {
		return false
	}
	t.arrivals[c] = arrival{service: service, attempt: attempt, at: now}
	return true
}

// countDrops follows a reading of the table that began at some time, and that took away the arrivals which it had.
func (t *tally) countDrops(began time.Time) {
	for c, a := range t.arrivals {
		switch age := began.Sub(a.at); {
		case !a.counted && age >= answerTime:
			t.counts.at(subject{service: a.service}).Dropped++
			a.counted = true
			t.arrivals[c] = a
		case age > retryTime:
			delete(t.arrivals, c)
		}
	}
}
