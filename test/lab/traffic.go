package lab

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// Tally counts results. Its zero value is empty.
type Tally struct {
	Total    int
	Outcomes map[Outcome]int
	Backends map[string]int
	// First has the first result of each outcome.
	First map[Outcome]Result
}

// Add counts one result.
func (t *Tally) Add(r Result) {
	t.Total++
	if t.Total == 1 {
		t.Outcomes, t.Backends, t.First = map[Outcome]int{}, map[string]int{}, map[Outcome]Result{}
	}
	t.Outcomes[r.Outcome]++
	if t.Outcomes[r.Outcome] == 1 {
		t.First[r.Outcome] = r
	}
	if r.Outcome == Served {
		t.Backends[r.Backend]++
	}
}

// Only returns an error if nothing was counted, or any other outcome was.
func (t Tally) Only(allowed ...Outcome) error {
	if t.Total == 0 {
		return fmt.Errorf("no request was made, want %v", allowed)
	}
	for outcome, first := range t.First {
		if !slices.Contains(allowed, outcome) {
			return fmt.Errorf("got %v, want only %v; the first from %s was %s", t.Outcomes, allowed, first.Client,
				first)
		}
	}
	return nil
}

// Traffic asks again and again in the background, one request at a time.
type Traffic struct {
	stop func()
	done chan struct{}

	mu    sync.Mutex
	tally Tally
}

// StartTraffic calls ask, such as a Flow's Ask method, with a pause after each call.
func StartTraffic(pause time.Duration, ask func() Result) *Traffic {
	stopped := make(chan struct{})
	t := &Traffic{stop: sync.OnceFunc(func() { close(stopped) }), done: make(chan struct{})}
	go func() {
		defer close(t.done)
		for {
			result := ask()
			t.mu.Lock()
			t.tally.Add(result)
			t.mu.Unlock()
			select {
			case <-stopped:
				return
			case <-time.After(pause):
			}
		}
	}()
	return t
}

// Traffic repeats a request, each time from a new source port.
func (ns *Namespace) Traffic(request Request, pause time.Duration) *Traffic {
	return StartTraffic(pause, func() Result { return ns.Ask(request) })
}

// Tally returns the counts so far.
func (t *Traffic) Tally() Tally {
	t.mu.Lock()
	defer t.mu.Unlock()
	return Tally{t.tally.Total, maps.Clone(t.tally.Outcomes), maps.Clone(t.tally.Backends), maps.Clone(t.tally.First)}
}

// Stop waits for the request under way, and returns the final counts.
func (t *Traffic) Stop() Tally {
	t.stop()
	<-t.done
	return t.Tally()
}
