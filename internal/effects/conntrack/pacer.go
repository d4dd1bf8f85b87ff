package conntrack

import "time"

const (
	// A pass is paid off by 50 times its CPU time, which is 2% of a core.
	payOff = 50
	// credit is how much may be owed without waiting. It lets the passes for a
	// few isolated changes start at once.
	credit = 15 * time.Second
	// maxRest bounds the wait for a pass, even where that exceeds the CPU share.
	maxRest = 20 * time.Second
	// firstBackoff is the rest after a failed pass. It doubles up to maxRest.
	firstBackoff = 500 * time.Millisecond
)

// pacer spaces passes by what they cost.
type pacer struct {
	paidOff  time.Time
	retryAt  time.Time
	failures int // In a row.
}

// rest returns how long the next pass must wait.
func (p *pacer) rest(now time.Time) time.Duration {
	return max(0, p.paidOff.Sub(now.Add(credit)), p.retryAt.Sub(now))
}

func (p *pacer) charge(now time.Time, cost time.Duration, failed bool) {
	owed := max(0, p.paidOff.Sub(now)) + cost*payOff
	p.paidOff = now.Add(min(owed, credit+maxRest))
	if !failed {
		p.failures = 0
		return
	}
	p.retryAt = now.Add(min(firstBackoff<<min(p.failures, 10), maxRest))
	p.failures++
}
