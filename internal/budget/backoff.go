package budget

import (
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Backoff is a wait that doubles with each failure in a row, from First up to Last.
type Backoff struct {
	First, Last time.Duration
	// Step is the current wait, and 0 after a success.
	Step time.Duration
	// Until is its end. That is up to a quarter early, so that nodes which failed
	// together do not retry together.
	Until time.Time
}

// Fail follows an attempt that has failed.
func (b *Backoff) Fail() {
	b.Step = min(max(2*b.Step, b.First), b.Last)
	b.Until = time.Now().Add(wait.Jitter(b.Step*3/4, 1.0/3))
}

// Reset follows one that has worked.
func (b *Backoff) Reset() { b.Step, b.Until = 0, time.Time{} }
